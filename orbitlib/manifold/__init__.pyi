from .estimator import OrbitManifold, PcaFallbackWarning
from .moments import Moments
from .orbit_atlas import OrbitAtlas, ToleranceWarning, load_manifold
from .splits import split_of
from .stream import PointStream, SavedState
from .theory.bounds import Covering, ModelClass, excess_risk_bound, rademacher_bound
from .theory.brackets import lie_bracket, orbit_dimension
from .theory.confidence import RiskBound, held_out_bound
from .theory.geometry import SteeringPath

__all__ = [
    "Covering",
    "ModelClass",
    "Moments",
    "OrbitAtlas",
    "OrbitManifold",
    "PcaFallbackWarning",
    "PointStream",
    "RiskBound",
    "SavedState",
    "SteeringPath",
    "ToleranceWarning",
    "excess_risk_bound",
    "held_out_bound",
    "lie_bracket",
    "load_manifold",
    "orbit_dimension",
    "rademacher_bound",
    "split_of",
]
