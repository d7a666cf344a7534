import pytest
import torch.distributed as dist

from trainer import ranks


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory):
    ranks.join("cpu", str(tmp_path_factory.mktemp("ranks") / "meeting"))
    yield
    dist.destroy_process_group()
