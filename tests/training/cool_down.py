from gpuplan.config.settings import Settings
from gpuplan.storage.database import open_database
from gpuplan.storage.journal import Journal
from gpuplan.training.drift import LAST_RETRAIN


def end_cool_down(folder):
    """Make it seem that the last retrain of the installation in this folder was long ago."""
    with open_database(Settings.load(folder / "gpuplan.yaml")) as engine:
        Journal(engine).put(LAST_RETRAIN, 0)
