"""`task=train`."""

from framework.config import Config
from framework.display import Display
from framework.job import Job
from framework.parallel.mesh import Mesh
from framework.run_folder import RunFolder
from framework.training.loop import train
from framework.training.session import open_session


def is_done(config: Config) -> bool:
    return RunFolder(config.run_dir).final.is_dir()


def run_on_rank(job: Job, mesh: Mesh) -> dict[str, float]:
    folder, display = RunFolder(job.config.run_dir, mesh.rank == 0), Display(mesh.rank == 0)
    folder.begin(job.config)
    with open_session(job, mesh, display) as session:
        return train(session, folder, display)
