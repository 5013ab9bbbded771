"""Makes compiling end the process, as a kernel that reads past its memory does."""

import os
import resource


def install():
    from sweeper.training.compiling.layers import CompiledLayers

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    CompiledLayers.prove = lambda *_: os.abort()
