"""ember, in the cpu image that kiln built: its own tests, and its server under OpenAI's client."""

import json
import os
import re
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest
from support import ROOT

TESTS = ROOT / "engine/tests"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOLS = {"PYTHONPATH": "/scratch/tools"}

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def user(text):
    return [{"role": "user", "content": text}]


PROMPTS = ["a", "the kiln fires the clay " * 9, "naïve 火 🔥", user("hot"), user("is it out?")]
SMOL_PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Über naïve 火山 🔥 and",
    "Count on: " + ", ".join(map(str, range(120))),
    user("Why does a kiln get so hot?"),
    [
        {"role": "system", "content": "Answer in one sentence."},
        *user("Name a planet."),
        {"role": "assistant", "content": "Mars."},
        *user("What colour is it?"),
    ],
]


class Image:
    """Runs the image with the engine's tests at /tests, and a writable /scratch."""

    def __init__(self, client, name, scratch):
        self.client, self.name, self.scratch = client, name, scratch

    @contextmanager
    def start(self, *, environment, volumes=(), **options):
        container = self.client.containers.run(
            self.name,
            detach=True,
            user=f"{os.getuid()}:{os.getgid()}",
            volumes=[f"{TESTS}:/tests:ro", f"{self.scratch}:/scratch", *volumes],
            environment={
                "HOME": "/scratch",
                "USER": "tester",
                "AWS_EC2_METADATA_DISABLED": "true",
                "DO_NOT_TRACK": "1",
                "HF_HUB_DISABLE_TELEMETRY": "1",
                # On a busy host, threads that spin while they wait slow the tests tenfold.
                "OMP_WAIT_POLICY": "passive",
                **environment,
            },
            **options,
        )
        try:
            yield container
        finally:
            container.remove(force=True)

    def python(self, *arguments, **environment):
        options = {"entrypoint": ["python", *arguments], "network_mode": "none"}
        with self.start(environment=TOOLS | environment, **options) as container:
            assert container.wait(timeout=900)["StatusCode"] == 0, container.logs().decode()
            return container.logs(stderr=False).decode()

    def oracle(self, model, prompts, max_tokens):
        arguments = ["/tests/oracle.py", model, str(max_tokens), json.dumps(prompts)]
        return json.loads(self.python(*arguments, HF_HUB_OFFLINE="1"))

    @contextmanager
    def serve(self, *arguments, environment=None, volumes=()):
        """Start the image's own entry point, with none of the tests' packages."""
        with self.start(
            command=[*arguments, "--port", "0"],
            network_mode="host",
            environment=environment or {},
            volumes=volumes,
        ) as container:

            def address():
                container.reload()
                log = container.logs().decode()
                assert container.status != "exited", log
                return re.search(r"at (http://127\.0\.0\.1:\d+)", log)

            url = f"{eventually(address, 600)[1]}/v1"
            with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client:
                yield client
            container.stop(timeout=20)
            assert container.wait()["StatusCode"] in (0, 143), "SIGTERM did not end the server"
            assert "Traceback" not in container.logs().decode()


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"nothing happened in {seconds} s"
        time.sleep(0.05)
    return result


@pytest.fixture(scope="module")
def image(docker_client, debian, run_in, tmp_path_factory):
    name, scratch = debian("cpu").image, tmp_path_factory.mktemp("ember")
    version = run_in(name, "python", "-c", "import platform; print(platform.python_version())")
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--require-hashes"]
    install += ["--no-deps", "--only-binary", ":all:", "--python-version", version.strip()]
    install += ["--target", scratch / "tools", "--requirement", TESTS / "requirements.txt"]
    subprocess.run(install, check=True)
    return Image(docker_client, name, scratch)


@pytest.fixture(scope="module")
def client(image):
    image.python("/tests/random_model.py", "/scratch/tiny")
    with image.serve("/scratch/tiny", "--name", "tiny", "--max-batch", "4") as client:
        yield client


@pytest.fixture(scope="module")
def wanted(image, client):
    return image.oracle("/scratch/tiny", PROMPTS, 32)


def ask(client, prompt, **options):
    options = {"model": "tiny", "temperature": 0, "max_tokens": 32} | options
    if isinstance(prompt[0], dict):
        return client.chat.completions.create(messages=prompt, **options)
    return client.completions.create(prompt=prompt, **options)


def text_of(choice):
    message = getattr(choice, "message", None) or getattr(choice, "delta", None)
    return message.content if message else choice.text


def ask_together(client, prompts, **options):
    """The answers to requests that are made at once, in the oracle's form."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(lambda prompt: ask(client, prompt, **options), prompts))
    return [
        {
            "prompt_tokens": answer.usage.prompt_tokens,
            "token_ids": answer.choices[0].token_ids,
            "text": text_of(answer.choices[0]),
        }
        for answer in answers
    ]


def health(client):
    return httpx.get(str(client.base_url.join("/health"))).json()


def test_the_engines_own_tests_pass_in_the_image(image):
    options = ["-q", "-p", "no:cacheprovider", "--ignore", "/tests/test_gpu.py"]
    report = image.python("-m", "pytest", *options, "/tests")
    assert re.fullmatch(r"\d+ passed(, \d+ warnings?)? in .*", report.splitlines()[-1]), report


def test_health_and_models(client):
    assert health(client) == {"status": "ok", "running": 0, "waiting": 0}
    assert [model.id for model in client.models.list()] == ["tiny"]


def test_concurrent_answers_equal_those_of_transformers(client, wanted):
    assert ask_together(client, PROMPTS * 2) == wanted * 2


def test_a_list_of_prompts_gets_a_choice_each(client, wanted):
    choices = ask(client, PROMPTS[:3]).choices
    assert [(c.index, c.text) for c in choices] == [(n, wanted[n]["text"]) for n in range(3)]


def test_a_prompt_may_be_tokens(client):
    answer = ask(client, [0, 7, 9], max_tokens=4).choices[0].token_ids
    assert ask(client, [0, 7, 9, *answer[:2]], max_tokens=2).choices[0].token_ids == answer[2:]


@pytest.mark.parametrize("index", [2, 3], ids=["completion", "chat"])
def test_a_stream_adds_up_to_the_whole_answer(client, wanted, index):
    *chunks, last = ask(client, PROMPTS[index], stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(map(text_of, choices)) == wanted[index]["text"]
    assert [choice.finish_reason for choice in choices] == [None] * 31 + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 32)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


def test_the_clients_stream_helper_builds_a_message_that_can_be_sent_back(client, wanted):
    options = {"model": "tiny", "temperature": 0, "max_completion_tokens": 32}
    with client.chat.completions.stream(messages=PROMPTS[3], **options) as stream:
        for _ in stream:
            pass
        message = stream.current_completion_snapshot.choices[0].message
    assert (message.role, message.content) == ("assistant", wanted[3]["text"])
    more = user([{"type": "text", "text": "go on"}])
    assert ask(client, [*PROMPTS[3], message.model_dump(), *more]).choices[0].token_ids


def test_a_stop_string_ends_the_answer_before_it(client, wanted):
    whole = wanted[0]["text"]
    stop = whole[12:15]
    [choice] = ask(client, PROMPTS[0], stop=[stop]).choices
    assert (choice.text, choice.finish_reason) == (whole[: whole.index(stop)], "stop")


def test_a_seed_repeats_a_sample(client):
    first, again, other = (ask(client, "a", temperature=1, seed=s).choices[0] for s in (5, 5, 6))
    assert first.token_ids == again.token_ids != other.token_ids


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_the_engine(client, stream):
    # Left alone, this would keep the engine busy for minutes.
    body = {"model": "tiny", "prompt": ["a"] * 256, "max_tokens": 500, "temperature": 0}
    url = str(client.base_url.join("completions"))
    if stream:
        with httpx.stream("POST", url, json=body | {"stream": True}) as response:
            assert next(response.iter_lines()).startswith("data: ")
    else:
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(url, json=body, timeout=1)
    eventually(lambda: health(client) == {"status": "ok", "running": 0, "waiting": 0}, 3)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt", "options", "status", "cause"),
    [
        ("火" * 600, {}, 400, "the context holds 512"),
        (user("火" * 600), {}, 400, "the context holds 512"),
        ("a", {"max_tokens": 511}, 400, "lower max_tokens"),
        ("a", {"model": "other"}, 404, "no model 'other'; ask for 'tiny'"),
        ("a", {"max_tokens": 0}, 400, "at least 1"),
        ("a", {"temperature": "warm"}, 400, "$.temperature"),
        ("a", {"n": 2}, 400, "$.n"),
        ("a", {"logit_bias": {"5": 1}}, 400, "unknown field `logit_bias`"),
        ([5, 10**30], {}, 400, "is unknown"),
        ([[]], {}, 400, "empty"),
        ([5, "a"], {}, 400, "prompt must be"),
        ([{"role": "pilot", "content": "a"}], {}, 400, "$.messages[0].role"),
        ([{"role": "assistant", "content": "a"}], {}, 400, "a user speaks first"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_request_gets_its_cause(client, prompt, options, status, cause, stream):
    with pytest.raises(openai.APIStatusError) as refusal:
        ask(client, prompt, stream=stream, **options)
    assert refusal.value.status_code == status
    assert cause in refusal.value.body["message"]
    assert ask(client, "a", max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("completions", b'{"model": "ti', 400, "truncated"),
        ("completions", b"[]", 400, "Expected `object`"),
        ("completions", b'{"model": "tiny"}', 400, "`prompt`"),
        ("completions", b'{"model": "tiny", "prompt": "\xff"}', 400, "malformed"),
        ("completions", b" " * (4 * 2**20 + 1), 413, "shorten it"),
        ("embeddings", b"{}", 404, "/v1/embeddings"),
        ("models", b"{}", 405, "POST /v1/models"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_malformed_request_gets_its_cause(client, path, body, status, cause):
    response = httpx.post(str(client.base_url.join(path)), content=body)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]
    assert health(client)["status"] == "ok"


@pytest.mark.proof
def test_smollm2_answers_as_it_does_in_transformers(image):
    """The server downloads the model by name, with the host's hub, proxy and CA settings."""
    passed_on = re.compile(r"HF_HUB_.*|HF_ENDPOINT|(https?|no)_proxy", re.IGNORECASE)
    environment = {name: value for name, value in os.environ.items() if passed_on.fullmatch(name)}
    volumes = []
    if bundle := ssl.get_default_verify_paths().cafile:
        environment["SSL_CERT_FILE"] = "/host-ca.pem"
        volumes.append(f"{os.path.realpath(bundle)}:/host-ca.pem:ro")
    with image.serve(SMOL, "--dtype=float32", environment=environment, volumes=volumes) as client:
        got = ask_together(client, SMOL_PROMPTS, model=SMOL, max_tokens=48)
    assert got == image.oracle(SMOL, SMOL_PROMPTS, 48)
    assert "Paris" in got[0]["text"]
