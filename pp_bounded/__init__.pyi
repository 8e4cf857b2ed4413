from ._diagnosis import Diagnosis as Diagnosis
from ._diagnosis import diagnose as diagnose
from ._jax.export import to_inference_data as to_inference_data
from ._jax.kernel import BoundedMALA as BoundedMALA
from ._options import InexactWarning as InexactWarning
from ._wall import WallWarning as WallWarning
