import pytest
import torch

from rl_torch.cores import Cores


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_a_service_borrows_cores_only_while_the_other_is_idle(tmp_path, one_thread):
    trainer, inference = Cores(str(tmp_path), "trainer", 2), Cores(str(tmp_path), "inference", 0)
    trainer.follow([block := torch.nn.Linear(1, 1)])
    with trainer.working():
        assert torch.get_num_threads() == 2
        with inference.working():
            torch.set_num_threads(2)  # in a run, inference is another process
            output = block(torch.ones(1))
            assert torch.get_num_threads() == 1
        output.backward()
        assert torch.get_num_threads() == 2
