"""The command line's contract, and the project's own rules."""

import json
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_folders_include_only_those_above_them_in_the_architecture():
    order = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert sorted(order) == sorted(folder.name for folder in (ROOT / "src").iterdir())
    for rank, folder in enumerate(order):
        for file in filter(Path.is_file, (ROOT / "src" / folder).rglob("*")):
            # Every include names its path from src/, so "../" cannot get round the order.
            used = set(re.findall(r'#\s*include "([^"/]+)/', file.read_text()))
            assert used <= set(order[: rank + 1]), file


ISO_C = """assert ctype errno float inttypes limits math setjmp stdalign stdarg stdatomic stdbool stddef stdint stdio
    stdlib string time wchar"""
COMPILERS = "arm_neon cpuid immintrin sanitizer/.* type_traits"
LIBRARIES = """cublas.* cuda.* curl/.* iconv jansson jerror jpeglib microhttpd openssl/.* pcre2 png uchardet utf8proc
    vulkan/.* webp/.* xxhash zlib"""


def test_only_os_includes_system_headers():
    allowed = re.compile("|".join(f"{ISO_C} {COMPILERS} {LIBRARIES}".split()))
    found = []
    for file in (ROOT / "src").rglob("*.[ch]*"):
        if file.suffix in (".c", ".h", ".cu", ".cuh") and not file.is_relative_to(ROOT / "src/os"):
            text = file.read_text()
            headers = re.findall(r"#\s*include <(.*?)(?:\.h)?>", text)
            found += [f"{file.name}: {header}" for header in headers if not allowed.fullmatch(header)]
            found += [f"{file.name}: {header}" for header in re.findall(r'#\s*include "(os/\w+/.*)"', text)]
    assert found == [], "call src/os/ instead, so that the code runs on every system"


@pytest.mark.parametrize("folders", ["posix linux", "posix macos", "windows"])
def test_each_system_defines_all_that_os_declares(folders):
    """tools/cross_check.py does not link, so it cannot tell."""
    os = ROOT / "src/os"
    declared = re.findall(r"^(?!static|typedef)\w.*?\b(rf_\w+)\(", "".join(f.read_text() for f in os.glob("*.h")), re.M)
    code = "".join(file.read_text() for folder in [".", *folders.split()] for file in (os / folder).glob("*.c"))
    missing = set(declared) - set(re.findall(r"^\w.*?\b(rf_\w+)\(", code, re.M))
    assert "rf_io_open" in declared and missing <= {"rf_machine_cores_at", "rf_machine_free_bytes_at"}


def types_defined_in(source):
    """The rf_ names that a C file gives to types. Declaring an opaque struct and defining it count as one."""
    code = re.sub(r'/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\\n])*"', "", source, flags=re.DOTALL)
    tags = re.findall(r"\b(?:struct|union|enum) (rf_\w+)\s*\{", code)
    n_bodies = 1
    while n_bodies:
        code, n_bodies = re.subn(r"\b(?:struct|union|enum)\b[\w\s]*\{[^{}]*\}", "BODY", code)
    aliases = []
    for declaration in re.findall(r"\btypedef\b([^;]*);", code):
        declaration = re.sub(r"RF_ARRAY\([^)]*\)|\[[^]]*\]|__attribute__\(\(.*\)\)", " ", declaration)
        name = re.findall(r"\w+", re.sub(r"\(\s*\*", " ", declaration, count=1).partition("(")[0])[-1]
        if name.startswith("rf_") and declaration.split() != ["struct", name, name]:
            aliases.append(name)
    return {*tags, *aliases}


def test_type_definitions_are_recognised():
    source = """typedef struct { union { int a; } u; } rf_a; typedef struct rf_opaque rf_opaque; struct rf_b { int b; };
        typedef bool rf_c(rf_x x); typedef void (*rf_d)(rf_x *x); typedef RF_ARRAY(rf_x) rf_e; typedef int rf_f[4];
        typedef enum { A } private; /* typedef int rf_comment; */"""
    assert types_defined_in(source) == {"rf_a", "rf_b", "rf_c", "rf_d", "rf_e", "rf_f"}


def test_each_public_type_name_is_defined_once():
    files = defaultdict(list)
    for file in (ROOT / "src").rglob("*.[ch]*"):
        if file.suffix in (".c", ".h", ".cu", ".cuh") and file.parent.name != "windows":  # it stands in for posix/
            for name in types_defined_in(file.read_text()):
                files[name].append(str(file.relative_to(ROOT)))
    assert "rf_error" in files
    assert {name: places for name, places in files.items() if len(places) > 1} == {}


def test_all_headers_can_be_included_together():
    """This finds any other public name with two meanings. The GPU's headers need its toolkit, and are left out."""
    headers = [h for h in sorted((ROOT / "src").rglob("*.h")) if not {"cuda", "windows"} & {*h.relative_to(ROOT).parts}]
    unit = "".join(f'#include "{header}"\n' for header in headers)
    command = "cc", "-std=c11", "-D_GNU_SOURCE", "-I", ROOT / "src", "-fsyntax-only", "-xc", "-"
    done = subprocess.run(command, input=unit, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_an_unexpected_skip_fails_ci(tmp_path):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('a_missing_package')")
    (tmp_path / "test_functions.py").write_text(
        "import pytest\n"
        "def test_gpu(): pytest.skip('no GPU')\n"
        "def test_tool(): pytest.skip('no tool')\n"
        "@pytest.mark.skip\n"
        "def test_marked(): pass\n"
    )
    command = sys.executable, "-m", "pytest", "--strict-skips", "--continue-on-collection-errors"
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 1 skipped, 2 errors" in done.stdout
    assert "--strict-skips" in (ROOT / ".ci/run").read_text()


def test_the_architecture_names_every_inner_folder():
    rows = re.findall(r"^\| `(\w+)` \|(.*)", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    named = {ROOT / "src" / outer / inner for outer, row in rows for inner in re.findall(r"`(\w+)/`", row)}
    assert named == set(filter(Path.is_dir, ROOT.glob("src/*/*")))


def test_only_the_descriptors_name_a_model_family():
    """Pre-tokenizers and chat formats are often called after a family, so their files may have such names."""
    source, descriptors = ROOT / "src", ROOT / "src/model/arch"
    fields = re.findall(r"\.(?:name|model_types) = (.*)", "".join(f.read_text() for f in descriptors.glob("*.c")))
    names = "|".join(set(re.findall(r'"(\w+)"', "".join(fields))))
    assert "qwen35moe" in names and "qwen3_5" in names
    for file in source.rglob("*.[ch]*"):
        if file.suffix in (".c", ".h", ".cu", ".cuh") and file.parent != descriptors:
            code = re.sub(r"/\*.*?\*/", "", file.read_text(), flags=re.DOTALL)
            assert not re.search(rf'(?i)arch_({names})|rf_arch_named\("', code), file
            is_text = file.relative_to(source).parts[0] in ("chat", "tokenizer") or file.stem == "tokenizer_config"
            assert is_text or not re.search(rf'"({names})"', code), file


def test_the_page_of_commands_is_what_help_prints(build):
    import command_page

    assert (ROOT / "docs/commands.md").read_text() == command_page.make(build / "riffle"), (
        "run: python3 tools/command_page.py build/riffle > docs/commands.md"
    )


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_in_the_docs_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            assert not anchor or anchor in anchors_in(target), f"{page.name}: {name}#{anchor}"


def test_the_pages_that_the_code_cites_exist():
    for file in filter(Path.is_file, (ROOT / "src").rglob("*")):
        for name in re.findall(r"\bdocs/\w+\.md", file.read_text()):
            assert (ROOT / name).exists(), f"{file}: {name}"


@pytest.mark.parametrize(
    "words, message",
    [
        ("frobnicate", 'unknown command "frobnicate"'),
        ("ask --modle m hello", "did you mean --model?"),
        ("ask --model m --port 1 hello", "unknown option --port"),
        ("serve --model m -z", "unknown option -z for this command"),
        ("bench", "--model is missing"),
        ("ask --model m", "an argument is missing"),
        ("ask --model --json hello", "--model needs a value"),
        ("serve --model m extra", '"extra" is one argument too many'),
        ("serve --model m --port 65536", "a whole number from 0 to 65535"),
        ("serve --model m --context 1.5", "a whole number"),
        ("serve --model m --keep=0", "a number from 0.001 to 1"),
        ("serve --model m --keep nan", "a number from"),
        ("serve --model m -ctk q3", "use auto | f16 | q8_0 | q4_0 | tq3"),
        ("serve --model m -ngl most", "give a number, all or auto"),
        ("serve --model m -ts 3:1", "such as 3,1"),
        ("serve --model m -ts 1,-1", "such as 3,1"),
        ("serve --model m -mg first", "give a GPU's number"),
        ("serve --model m --vram lots", "write it like 22GiB"),
        ("serve --model m --log-prompts=yes", "takes no value"),
        ("serve --model m --prefill-curve 9000:0.3 100:0.2", "rising order"),
        ("serve --model m --prefill-curve 9000:3", "TOKENS:KEEP"),
    ],
)
def test_a_bad_command_line_names_cause_and_remedy(riffle, words, message):
    done = riffle(*words.split(), fails=True)
    assert done.returncode == 2 and message in done.stderr


def test_the_flags_of_llama_server_and_pflash_are_understood(riffle, tmp_path):
    flags = (
        "-c 4096 -t 1 -np 2 -md none -ctk q8_0 -ctv q4_0 --alias x --api-key k -ngl 99 -fa on --jinja -fa --metrics "
        "-b 2048 -ub 512 -ngld 99 "
        "--prefill-compression always --prefill-threshold 9 --prefill-keep-ratio 0.1 --prefill-skip-park "
        "--prefill-curve 10:0.5 20:0.4,30:0.3 --prefill-drafter none --max-ctx 4096 --port 0"
    )
    done = riffle("serve", "-m", tmp_path / "absent.gguf", *flags.split(), fails=True)
    assert done.returncode == 1 and "absent.gguf" in done.stderr
    assert done.stderr.count("has no effect") == 7


def test_bench_gives_both_rates(riffle, tiny):
    rates = json.loads(riffle("bench", "--model", tiny / "qwen35", "--prompt", 70, "--generate", 3, "--json").stdout)
    assert rates["prefill_tok_s"] > 0 and rates["decode_tok_s"] > 0
    assert "lower --prompt" in riffle("bench", "--model", tiny / "llama", "--prompt", 99999, fails=True).stderr
