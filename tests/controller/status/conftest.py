from tests.web.conftest import installation

__all__ = ["installation"]
