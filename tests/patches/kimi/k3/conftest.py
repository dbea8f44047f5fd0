"""Fixtures that serve K3 with the fake tokenizer, and with each revision of Moonshot's encoder."""

from pathlib import Path

import pytest

from kpatch.patches.kimi.checks.harness.k3_builders import format_turn
from tests.patches.kimi.conversations import agent
from tests.support import ENVIRONMENTS

DRIVER = Path(__file__).with_name("in_server.py")
MODEL_WRITER = Path(__file__).with_name("models.py")
DEFAULT_OUTPUT = format_turn("Hm.", "Hi.")
FIRST_ENCODER, SECOND_ENCODER = "encoding_k3.py.first", "encoding_k3.py"
REFERENCE_MARKS = [pytest.mark.reference, pytest.mark.since(ENVIRONMENTS[-1])]
REFERENCE_ENCODERS = [
    pytest.param(SECOND_ENCODER, id="second-encoder", marks=REFERENCE_MARKS),
    pytest.param(FIRST_ENCODER, id="first-encoder", marks=REFERENCE_MARKS),
]


class K3Server:
    """A `Server` with the settings of a K3 model. `options` are those of `models.write_model`."""

    def __init__(self, server, directory, **options):
        self.server, self.encoder = server, options.get("encoder")
        server.run_in_server(
            MODEL_WRITER, "write_model", {"k3": {}}, directory=str(directory), **options
        )
        self.settings = {"k3": {}, "model": str(directory)}

    def post_request(self, api, body, output=DEFAULT_OUTPUT, finish="stop", step=None, **options):
        options = {"settings": self.settings, **options}
        return agent.post_request(self.server, api, body, output, finish, step, **options)

    def run_function(self, name, **arguments):
        return self.server.run_in_server(DRIVER, name, self.settings, **arguments)


@pytest.fixture(scope="session", params=[pytest.param(None, id="fake"), *REFERENCE_ENCODERS])
def encoder(request):
    """The file name of Moonshot's encoder, or None for the fake tokenizer."""
    return request.param


@pytest.fixture(scope="session")
def k3_server(server, encoder, reference, tmp_path_factory):
    source = encoder and str(
        reference("kimi-k3", encoder, "tokenization_kimi.py", "tiktoken.model")
    )
    return K3Server(server, tmp_path_factory.mktemp("k3"), source=source, encoder=encoder)
