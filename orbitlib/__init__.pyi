from .elevation.change import compare_surfaces
from .errors import InputError, OrbitError
from .lyapunov.exponents import LyapunovResult, lyapunov_exponents
from .lyapunov.models import load_model
from .lyapunov.models.preprocessing import prepare_images
from .manifold import OrbitAtlas, OrbitManifold
from .manifold.dimension import intrinsic_dimension
from .readers.clouds import read_cloud
from .readers.images.decoding import read_image

__all__ = [
    "InputError",
    "LyapunovResult",
    "OrbitAtlas",
    "OrbitError",
    "OrbitManifold",
    "compare_surfaces",
    "intrinsic_dimension",
    "load_model",
    "lyapunov_exponents",
    "prepare_images",
    "read_cloud",
    "read_image",
]
__version__: str
