"""Every figure in docs/performance.md. Run each with `python -m benchmarks.NAME`, on an idle machine."""

import os

os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="2")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
for name in "BATCHWIRE_SERVER", "RANK", "WORLD_SIZE":
    os.environ.pop(name, None)
