from nbpkg.model_check.precision.check import record as record  # FORWARD: use precision.check.record
from nbpkg.model_check.precision.recording_file import is_recording as is_recording  # FORWARD
