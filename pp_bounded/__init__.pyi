from ._io.export import to_inference_data as to_inference_data
from ._jax.kernel import BoundedMALA as BoundedMALA
from ._jax.mixture import sample_mixture as sample_mixture
from ._mixture.join import ModeWarning as ModeWarning
from ._mixture.resampling import resample as resample
from ._run.diagnosis import diagnose as diagnose
from ._sampler.options import InexactWarning as InexactWarning
from ._sampler.wall import WallWarning as WallWarning
