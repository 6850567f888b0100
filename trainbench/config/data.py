"""Where a benchmark's data comes from."""

from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from trainbench.config.launcher import Text
from trainbench.core.importing import TARGET
from trainbench.core.models import Frozen, digest

# Hashes use these fixed names for our classes and functions, so that moving a module changes none.
HASHED_NAMES = {
    name.rpartition(".")[2]: f"trainbench.{name}"
    for name in (
        *("data.bccd.as_openimages", "data.fashion_mnist.as_encodings", "data.gsm8k.pack"),
        *("data.movietweetings.as_clicks", "data.text.join_members", "data.wordnet.as_graph"),
        *("workloads.deepseek.DeepSeek", "workloads.dlrm.Dlrm", "workloads.flux.Flux"),
        *("workloads.gpt_oss.GptOss", "workloads.llama.Llama", "workloads.lora.Lora"),
        *("workloads.retinanet.RetinaNet", "workloads.rgat.Rgat"),
        *("data.text.tokenize", "workloads.causal_lm.CausalLM"),
    )
}


def _names_an_object(spec: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(spec.get(TARGET), str):
        raise ValueError(f"needs {TARGET}: module.Name")
    return spec


def _stays_inside(pattern: str) -> str:
    path = PurePosixPath(pattern)
    if not path.parts or path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{pattern!r} must name files inside the data set's folder")
    return pattern


Name = Annotated[str, Field(pattern=r"^\w[\w.+-]*$", max_length=200)]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$"), AfterValidator(str.lower)]
ObjectSpec = Annotated[dict[str, Any], AfterValidator(_names_an_object)]
Pattern = Annotated[str, AfterValidator(_stays_inside)]


class UserFiles(Frozen):
    """The files and variables that a user's own workload, preparation or command depends on."""

    files: dict[Path, str] = Field(default_factory=dict)  # a fingerprint of each file
    variables: list[str] = Field(default_factory=list)  # environment variables that it may read
    may_resume: bool = False  # whether a command's code mentions checkpoints
    has_code: bool = False  # whether the class or function is in a config folder
    revision_is_stated: bool = False
    # The next five tell the nodes where to watch for reads of files that `files` has missed.
    is_workload: bool = False
    folders: list[Path] = Field(default_factory=list)  # the working and the config folders
    outside: list[Path] = Field(default_factory=list)  # paths elsewhere that the code names
    wanted: list[str] = Field(default_factory=list)  # names and patterns that the code may read
    written: list[str] = Field(default_factory=list)  # file names that the code's text writes to
    format_1_revision: str | None = None  # the revision as release 0.2.0 computed it

    def looks_for(self, path: Path) -> bool:
        return any(map(path.match, self.wanted)) and path.name not in self.written


def portable(spec: dict[str, Any], user_files: UserFiles | None) -> dict[str, Any]:
    """A `_target_` and its options without module and folder paths, so that its hash is stable."""
    package, name = spec[TARGET].partition(".")[0], spec[TARGET].rpartition(".")[2]
    if user_files is None:
        hashed_name = HASHED_NAMES.get(name) if package == "trainbench" else None
        return spec | {TARGET: hashed_name or spec[TARGET]}
    user_paths = {place for path in user_files.files for place in (path, path.parent)}

    def shortened(value: Any) -> Any:
        if not isinstance(value, str) or "/" not in value:
            return value
        ending = Path(value.removeprefix("~/")).parts
        return ending[-1] if any(p.parts[-len(ending) :] == ending for p in user_paths) else value

    options = {key: shortened(value) for key, value in spec.items()}
    return options | {TARGET: name if user_files.has_code else f"{package}.{name}"}


class Source(Frozen):
    """One file, from disk, from a URL or from the user's package index."""

    file: Name = Field(description="The file's name.")
    sha256: Sha256 = Field(description="The file's SHA-256.")
    url: str | None = Field(None, description="Where to download it, if it is not at `path`.")
    package: str | None = Field(None, description="A package on your pip index that has the file.")
    path: Path | None = Field(None, description="Where the file is on disk.")
    in_deb: str | None = Field(None, description="The file's path in a Debian package at `url`.")
    # If mirrors pack the same content differently, `sha256` can be that of the unpacked content:
    members: str | None = Field(
        None, description="Hash only the tar members that match this pattern, joined in name order."
    )
    gunzipped: bool = Field(False, description="Hash the content after unzipping it.")
    is_text: bool = Field(
        False, description="Hash a file or folder as text, whatever its BOMs and line endings."
    )


class Supplied(Frozen):
    """Files too large to fetch and hash. The user downloads them, and they are read in place."""

    what: str = Field(description="What the files are, for the message if they are missing.")
    how: str = Field(description="How to get them, for the same message.")
    files: list[Pattern] = Field(min_length=1, description="Their glob patterns in the folder.")
    required: list[Pattern] = Field(
        default_factory=list,
        description="Names that must all exist, with `{a,b}` and `{0..9}` as in Bash.",
    )


class Data(Frozen):
    name: Name = Field(description="The data set's name.")
    sources: list[Source] = Field(default_factory=list)
    prepare: ObjectSpec | None = Field(
        None, description="A function that prepares the sources, as `_target_`, and its options."
    )
    prepared: dict[str, Sha256] = Field(
        default_factory=dict, description="The expected SHA-256 of prepared files, by name."
    )
    revision: Text | None = Field(
        None, description="The version of your preparation, by default a hash of its files."
    )
    user_files: UserFiles | None = None
    supplied: list[Supplied] = Field(default_factory=list)
    folder: Path | None = Field(None, description="Where supplied files are, if not in the cache.")

    @model_validator(mode="after")
    def _check_sources_or_supplied(self) -> Self:
        if bool(self.sources) == bool(self.supplied):
            raise ValueError("needs either sources or supplied")
        if self.supplied and (self.prepare or self.prepared):
            raise ValueError("supplied files are read in place, so they cannot be prepared")
        if self.sources and self.folder:
            raise ValueError("folder is for supplied files. TRAINBENCH_DATA moves fetched ones")
        return self

    @property
    def patterns(self) -> list[str]:
        return [pattern for part in self.supplied for pattern in part.files]

    @property
    def content(self) -> dict[str, Any]:
        """Everything that determines the samples, but not where they are downloaded from."""
        revision = {"revision": self.revision} if self.revision else {}
        if self.supplied:
            return {"name": self.name, "supplied": self.patterns} | revision
        return {
            "sources": {source.file: source.sha256 for source in self.sources},
            "prepare": portable(self.prepare, self.user_files) if self.prepare else None,
        } | revision

    @property
    def digest(self) -> str:
        return digest(list(self.content.values()))

    @property
    def format_1_digest(self) -> str:
        """The digest as 0.2.0 computed it, from the path and the code of the user's module."""
        if self.supplied:
            return digest([self.name, self.patterns])
        if not self.user_files:
            return self.digest
        revision = filter(None, [self.user_files.format_1_revision])
        return digest([self.content["sources"], self.prepare, *revision])
