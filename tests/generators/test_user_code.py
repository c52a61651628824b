"""Cache keys of plug-ins and commands: stored results are reused exactly when they are valid."""

import random
import shutil
import sys
import venv
from pathlib import Path

import pytest

from tests.support.generation import parse_model_entry
from tiif_ray.backends import ResourceAllocation
from tiif_ray.config.sweep import expand_sweep
from tiif_ray.errors import InputError, ModelError
from tiif_ray.generators.key_changes import describe_key_changes
from tiif_ray.generators.registry import create_generator_spec
from tiif_ray.generators.runner import GeneratorRunner
from tiif_ray.storage.cache_keys import compute_backend_key
from tiif_ray.utils import user_code
from tiif_ray.utils.user_code import CodeVersionResolver

# It returns, as its image's text, the value that it read from each of its inputs.
GENERATOR = """
import importlib, os, sys
from pathlib import Path
import lab_eager
from lab_package import nested

def train():
    import lab_unused

class Generator:
    def __init__(self, config, model_dir, history=None, **other_options):
        self.config, self.history = config, history
        files = [Path(config), *sorted(p for p in Path(model_dir).rglob("*") if p.is_file())]
        self.values = [file.read_text() for file in files]

    def load(self, checkpoint):
        self.values[0] = Path(self.config).read_text()

    def describe(self):
        import lab_lazy
        sys.path.insert(0, str(Path(__file__).parents[1] / "vendor"))
        dynamic = importlib.import_module("lab_" + "dynamic")
        sys.path.pop(0)
        if self.history:
            with open(self.history, "a") as file:
                file.write("called")
        modules = (lab_eager, nested.sibling, lab_lazy, dynamic)
        return " ".join([*(str(module.VALUE) for module in modules), *self.values])

    def generate(self, prompts, seeds, settings):
        from tiif_ray.records import Picture
        return [Picture(refusal="no image", text=self.describe())]

if __name__ == "__main__":
    import tiif_adapter
    generator = Generator(**dict(argument[2:].split("=") for argument in sys.argv[1:]))
    reply = lambda *_: [{"refusal": "no image", "text": generator.describe()}]
    tiif_adapter.serve(reply, generator.load)
"""
INPUTS = (
    "src/lab_eager.py",
    "src/lab_package/sibling.py",
    "src/lab_lazy.py",
    "vendor/lab_dynamic.py",
    "config.txt",
    "weights/.hydra/config.yaml",
)


class Project:
    """A user's project. `run` generates only if the cache key is new, as a job does."""

    def __init__(self, root, backend_type, monkeypatch):
        self.backend_type, self.monkeypatch = backend_type, monkeypatch
        self.run_directory = root / "runs/first"
        self.stored_texts, self.generation_count, self.values = {}, 0, {}
        self.set_root(root)
        self.write("runs/first/tiif-ray.json", "{}")
        self.write("src/lab_generator.py", GENERATOR)
        self.write("src/lab_package/__init__.py", "")
        self.write("src/lab_package/nested.py", "from . import sibling")
        self.write("src/lab_unused.py", "")
        for name in INPUTS:
            self.edit(name, 0)

    def set_root(self, root):
        self.root = root
        self.monkeypatch.syspath_prepend(root / "src")

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def edit(self, name, value):
        self.values[name] = str(value)
        self.write(name, f"VALUE = {value}" if name.endswith(".py") else str(value))

    def get_expected_text(self):
        return " ".join(self.values.values())

    def create_spec(self, options=(), resolver=None, interpreter=(sys.executable,), **entry):
        paths = {"config": "config.txt", "model_dir": "weights", **dict(options)}
        options = {name: str(self.root / path) for name, path in paths.items()}
        if self.backend_type == "plug-in":
            entry |= {"backend": "lab_generator:Generator", "options": options}
        else:
            arguments = [f"--{name}={value}" for name, value in options.items()]
            entry["command"] = [*interpreter, "src/lab_generator.py", *arguments]
        entry = parse_model_entry({"name": "m", **entry}, base_directory=self.root)
        resolver = resolver or CodeVersionResolver(str(self.run_directory))
        return resolver.pin_version(create_generator_spec(expand_sweep([entry], "job")[0]))

    def run(self, **entry):
        if (key := compute_key(spec := self.create_spec(**entry))) not in self.stored_texts:
            self.generation_count += 1
            runner = GeneratorRunner(ResourceAllocation())
            try:
                self.stored_texts[key] = generate_text(runner, spec)
            finally:
                runner.close()
        return self.stored_texts[key]


def compute_key(spec):
    digests = {role: source.compute_content_digest() for role, source in spec.artifacts.items()}
    return compute_backend_key(spec.identity, digests)


def generate_text(runner, spec):
    return runner.generate(spec, ["a cat"], [1], expected_count=1)[0].text


@pytest.fixture(params=["plug-in", "command"])
def project(request, tmp_path, monkeypatch):
    # Python validates bytecode by size and whole seconds, and these tests edit faster than that.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield Project(tmp_path / "project", request.param, monkeypatch)
    for name in [name for name in sys.modules if name.startswith("lab_")]:
        del sys.modules[name]


command_only = pytest.mark.parametrize("project", ["command"], indirect=True)
plugin_only = pytest.mark.parametrize("project", ["plug-in"], indirect=True)


@pytest.mark.parametrize("name", INPUTS)
def test_key_changes_with_each_input_and_returns_when_reverted(project, name):
    for value, generation_count in ((0, 1), (0, 1), (1, 2), (1, 2), (0, 2)):
        project.edit(name, value)
        assert project.run() == project.get_expected_text()
        assert project.generation_count == generation_count


def test_random_edits_never_reuse_a_stale_result(project):
    rng, states = random.Random(0), set()
    for _ in range(20):
        project.edit(rng.choice(INPUTS[2:5]), rng.randrange(2))
        states.add(project.get_expected_text())
        assert project.run() == project.get_expected_text()
    assert project.generation_count == len(states)


def test_key_ignores_module_that_is_never_imported(project):
    project.run()
    project.write("src/lab_unused.py", "VALUE = 1")
    project.run()
    assert project.generation_count == 1


def test_key_covers_new_file_in_named_directory(project):
    project.run()
    project.edit("weights/ema.txt", 5)
    assert project.run() == project.get_expected_text()


@pytest.mark.parametrize("exists_before", [False, True])
def test_key_ignores_files_that_the_program_writes(project, exists_before):
    if exists_before:
        project.write("history.txt", "earlier")
    for index in range(3):
        project.write("samples/preview.png", str(index))
        project.run(options={"history": "history.txt", "output_dir": "samples"})
    assert project.generation_count == 1


def test_code_directory_ignores_outputs_caches_and_checkpoints(project):
    project.write("ckpt/step-1/model.pt", "1")
    entry = {"code": ".", "checkpoints": "ckpt/step-*/model.pt"}
    project.run(**entry)
    for name in (".git/HEAD", "runs/first/a.png", "slurm-7.out", "ckpt/step-2/model.pt"):
        project.write(name, "new")
    project.write(".venv/pyvenv.cfg", "")
    project.write("job.yaml", "suite: starter\nmodels: []")
    project.run(**entry)
    assert project.generation_count == 1
    project.write(".hydra/config.yaml", "lr: 1")
    project.run(**entry)
    assert project.generation_count == 2


def test_identity_replaces_modules_and_named_files(project):
    first_text = project.run(identity="v1")
    for name in INPUTS:
        project.edit(name, 1)
    assert project.run(identity="v1") == first_text
    assert compute_key(project.create_spec(identity="v2")) not in project.stored_texts


@command_only
def test_moved_project_is_reused_and_still_tracked(project, tmp_path):
    project.run()
    project.set_root(Path(shutil.copytree(project.root, tmp_path / "upload/copy")))
    project.run()
    assert project.generation_count == 1
    for name in INPUTS:
        project.edit(name, 1)
        assert project.run() == project.get_expected_text()


@plugin_only
def test_plugin_is_imported_again_from_another_directory(project, tmp_path):
    project.run()
    project.set_root(Path(shutil.copytree(project.root, tmp_path / "copy")))
    project.edit("src/lab_eager.py", 7)
    assert project.run() == project.get_expected_text()


def test_equal_code_has_equal_key_in_another_run_directory(project, tmp_path):
    project.run()
    resolver = CodeVersionResolver(str(tmp_path / "second"))
    assert compute_key(project.create_spec(resolver=resolver)) in project.stored_texts
    project.edit("src/lab_lazy.py", 1)
    resolver = CodeVersionResolver(str(tmp_path / "third"))
    assert compute_key(project.create_spec(resolver=resolver)) not in project.stored_texts


def test_live_worker_runs_the_code_of_each_key(project, runner):
    resolver = CodeVersionResolver(str(project.run_directory))
    old_spec, old_text = project.create_spec(resolver=resolver), project.get_expected_text()
    generate_text(runner, old_spec)
    project.edit("src/lab_eager.py", 1)
    assert generate_text(runner, old_spec) == old_text
    resolver.refresh()
    new_spec = project.create_spec(resolver=resolver)
    assert compute_key(new_spec) != compute_key(old_spec)
    assert generate_text(runner, new_spec) == project.get_expected_text()


@command_only
@pytest.mark.parametrize("name", ["src/lab_lazy.py", "config.txt"])
def test_second_worker_rejects_files_edited_during_the_job(project, runner, name):
    spec, expected_text = project.create_spec(), project.run()
    project.edit(name, 1)
    with pytest.raises(ModelError, match=name):
        generate_text(runner, spec)
    project.edit(name, 0)
    assert (project.run(), project.generation_count) == (expected_text, 1)


@command_only
def test_command_key_covers_interpreter_and_editable_install_only(project, tmp_path):
    project.run()
    venv.create(tmp_path / "env", symlinks=True)
    [site_packages] = tmp_path.glob("env/lib/*/site-packages")
    (site_packages / "lab.pth").write_text(str(project.root / "editable"))
    (site_packages / "installed.py").touch()
    project.write("editable/lab_core.py", "import installed\nVALUE = 0")
    project.write("src/lab_eager.py", "from lab_core import VALUE")
    interpreter = [str(tmp_path / "env/bin/python")]
    assert compute_key(project.create_spec(interpreter=interpreter)) != compute_key(
        project.create_spec()
    )
    project.run(interpreter=interpreter)
    (site_packages / "installed.py").write_text("version = 2")
    project.run(interpreter=interpreter)
    assert project.generation_count == 2
    project.write("editable/lab_core.py", "VALUE = 9")
    assert project.run(interpreter=interpreter).startswith("9 ")


@command_only
def test_command_without_site_falls_back_to_import_statements(project):
    for value in (0, 1):
        project.edit("src/lab_lazy.py", value)
        assert project.run(interpreter=[sys.executable, "-S"]) == project.get_expected_text()


@command_only
def test_command_still_runs_its_own_sitecustomize(project, monkeypatch):
    project.write("site/sitecustomize.py", "import builtins\nbuiltins.CUSTOM = 4")
    project.write("src/lab_eager.py", "VALUE = CUSTOM")
    monkeypatch.setenv("PYTHONPATH", str(project.root / "site"))
    assert project.run().startswith("4 ")


def test_named_directory_over_the_limit_is_rejected(project, monkeypatch):
    monkeypatch.setattr(user_code, "MAX_NAMED_FILES", 1)
    with pytest.raises(InputError, match="identity"):
        project.create_spec()


def test_describe_key_changes_names_the_file_and_the_setting(project):
    stored_spec = project.create_spec(settings={"cfg": 4})
    project.run(settings={"cfg": 4})
    project.edit("vendor/lab_dynamic.py", 1)
    spec = project.create_spec(settings={"cfg": 5})
    assert describe_key_changes(stored_spec.identity, spec.identity, spec.user_code) == [
        f"{project.root}/vendor/lab_dynamic.py changed",
        "settings.cfg changed from 4 to 5",
    ]


@plugin_only
def test_relative_option_path_is_also_found_beside_the_module(project):
    entry = {"name": "m", "backend": "lab_generator:Generator", "options": {"style": "a/b.txt"}}
    keys = set()
    for text in "01":
        project.write("src/a/b.txt", text)
        [model] = expand_sweep([parse_model_entry(entry)], "job")
        keys.add(compute_key(create_generator_spec(model)))
    assert len(keys) == 2


def test_live_worker_rejects_named_file_that_it_reads_after_an_edit(project, runner):
    specs = []
    for step in (1, 2):
        project.write(f"ckpt/step-{step}", str(step))
        specs.append(project.create_spec(checkpoints=f"ckpt/step-{step}"))
    generate_text(runner, specs[0])
    project.edit("config.txt", 1)
    generate_text(runner, specs[0])
    with pytest.raises(ModelError, match=r"config\.txt"):
        generate_text(runner, specs[1])
