# FORWARD: use nbpkg.runtime.tensor_store.writing, TensorWriter and SizeLimitError
from nbpkg.runtime.tensor_store import SizeLimitError as TooLarge
from nbpkg.runtime.tensor_store import TensorWriter as Shelf

__all__ = ["Shelf", "TooLarge"]
