"""What needs no Slurm. `tests/system` has the rest."""

import subprocess

from support.runs import rl, write_config


def test_a_dry_run_prints_a_script_that_bash_accepts_and_a_second_line_is_refused(tiny, tmp_path):
    config = write_config(tmp_path, tiny(), slurm={"gpus": 8, "time": "1:00:00"}, inference={"machines": 3})
    script = rl(*config, "--dry-run", "--slurm.args", "--mem=0").stdout
    assert all(f"#SBATCH --{flag}\n" in script for flag in ("nodes=4", "gpus-per-node=8", "time=1:00:00", "mem=0"))
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    assert "line break" in rl(*config, "--dry-run", "--slurm.partition", "a\nls", status=2).stderr
    assert not (tmp_path / "run").exists()
