from ._model import Mode as Mode
from ._model import NetModel as NetModel
from ._model import as_model as as_model
from ._nets import CNN as CNN
from ._nets import MLP as MLP
from ._nets import ResNet18 as ResNet18
from ._priors import ConflictingPrior as ConflictingPrior
from ._priors import GaussianPrior as GaussianPrior
