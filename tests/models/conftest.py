import os

import pytest
from models.kit import APIS


@pytest.fixture(autouse=True)
def no_provider_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "ANTHROPIC_", "OLLAMA_"))]:
        monkeypatch.delenv(name)


@pytest.fixture(params=APIS, ids=lambda api: api.name)
def api(request):
    return request.param


@pytest.fixture
async def connect(server):
    """Makes a model whose server gives these answers."""
    models = []

    def connect(api, *answers, **options):
        server.answers = list(answers)
        models.append(api.model_class("m", **{"base_url": server.url, **options}))
        return models[-1]

    yield connect
    for model in models:
        await model.aclose()
