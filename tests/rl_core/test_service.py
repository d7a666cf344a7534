import errno

import pytest

from rl_core.service import is_disk_full


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError(errno.ENOSPC, "in a library's own words"), True),
        (OSError(errno.EDQUOT, "in a library's own words"), True),
        (Exception("Error while serializing: I/O error: No space left on device (os error 28)"), True),
        (OSError(errno.EACCES, "Permission denied"), False),
    ],
)
def test_a_full_disk_is_known_by_its_errno_or_by_the_text_of_safetensors(error, expected):
    assert is_disk_full(error) == expected
