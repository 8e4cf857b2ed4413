from ._diagnosis import diagnose as diagnose
from ._export import to_inference_data as to_inference_data
from ._jax.kernel import BoundedMALA as BoundedMALA
from ._jax.mixture import sample_mixture as sample_mixture
from ._mixture import ModeWarning as ModeWarning
from ._options import InexactWarning as InexactWarning
from ._resampling import resample as resample
from ._wall import WallWarning as WallWarning
