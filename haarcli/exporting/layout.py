"""The records and error codes of an exported library. `templates/haar.h` declares the same for C."""

import numpy as np

from haarcli.jit import define_record

INVALID_ARGUMENT = -1
TOO_MANY_WINDOWS = -2
TOO_MANY_SCALES = -3

C_DETECTION = define_record(
    x=np.int32, y=np.int32, w=np.int32, h=np.int32, angle=np.float32, score=np.float32, label=np.int32
)

# The arguments of the steps contain addresses, which are known only at run time. So each word is stored as an
# offset from one of these bases. The steps' functions follow them.
LITERAL_BASE, DATA_BASE, WORKSPACE_BASE, FIRST_FUNCTION_BASE = range(4)
RELOCATION = define_record(offset=int, base=int)

# A workspace holds the counters, the state, the steps' scratch memory, the words, and the memory for arrays.
PROGRAM = define_record(
    step_count=int,
    word_count=int,  # the STEP records, then the steps' arguments
    words_offset=int,
    memory_offset=int,
)
