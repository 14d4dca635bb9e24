"""Compiles riffle for Windows and macOS without linking it: cross_check.py [--all] JOBS

The compiler, and both systems' headers, come from the `ziglang` package. The other libraries' headers are this
machine's. src/os/ is compiled, and the syntax of the rest is checked. With --all, every file is compiled, with the
unit tests.
"""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

ROOT = Path(__file__).parent.parent
ZIG = Path(str(resources.files("ziglang")))
LIBRARY_HEADERS = """cmocka.h curl histedit.h jansson*.h jconfig.h jerror.h jmorecfg.h jpeglib.h microhttpd.h openssl
    pcre2.h png*.h uchardet/uchardet.h utf8proc.h vk_video vulkan webp xxhash.h zconf.h zlib.h"""
ICONV_H = """typedef void *iconv_t; iconv_t iconv_open(const char *, const char *); int iconv_close(iconv_t);
__SIZE_TYPE__ iconv(iconv_t, char **, __SIZE_TYPE__ *, char **, __SIZE_TYPE__ *);"""  # this machine's needs glibc
FLAGS = """-std=c11 -Wall -Wextra -Wshadow -Wstrict-prototypes -Werror -Wno-missing-field-initializers -D_GNU_SOURCE
    -DRF_VERSION="0" -DRF_TINY_MODELS="" -DRF_HAVE_VULKAN -DRF_ISA=portable -include os/gnu.h -nostdinc"""
FILES_PER_RUN = 16


@dataclass
class System:
    name: str
    os_folders: tuple[str, ...]
    headers: str
    flags: str
    kernel_flags: str  # of its best instruction set


WINDOWS = System(
    "Windows",
    ("windows",),
    "any-windows-any",
    "-target x86_64-w64-windows-gnu -D_UCRT -D_WIN32_WINNT=0x0A00 -D_POSIX_THREAD_SAFE_FUNCTIONS",
    "-mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni",
)
MACOS = System("macOS", ("posix", "macos"), "any-darwin-any", "-target arm64-apple-macos13", "-march=armv8.2-a+dotprod")


def link_library_headers(folder: Path) -> None:
    """Links only those, so that a header of Linux cannot stand in for one that a system lacks."""
    (folder / "iconv.h").write_text(ICONV_H)
    for include in Path("/usr/include"), *Path("/usr/include").glob("*-linux-gnu"):
        for found in (path for pattern in LIBRARY_HEADERS.split() for path in include.glob(pattern)):
            for header in found.glob("*.h") if found.is_dir() else [found]:
                link = folder / header.relative_to(found.parent)
                link.parent.mkdir(exist_ok=True)
                if not link.exists():
                    link.symlink_to(header)


def commands_for(system: System, headers: Path, everything: bool) -> list[list[str]]:
    includes = [ZIG / "lib/include", ZIG / "lib/libc/include" / system.headers, headers]
    compiler = [str(ZIG / "zig"), "clang", *system.flags.split(), *FLAGS.split(), f"-I{ROOT}/src", f"-I{ROOT}/tests"]
    compiler += [f"-isystem{folder}" for folder in includes]
    own = [file for folder in (".", *system.os_folders) for file in (ROOT / "src/os" / folder).glob("*.c")]
    rest = [file for file in ROOT.glob("src/**/*.c") if not {"os", "cuda"} & {*file.relative_to(ROOT).parts}]
    if everything:
        own += [*rest, *ROOT.glob("tests/unit/*.c"), *ROOT.glob("tests/support/*.c")]
    groups = [("-c", own), ("-fsyntax-only", [] if everything else rest)]
    commands = []
    for action, files in groups:
        # The fixed-point kernels are for x86 alone.
        kernels = [
            file for file in files if file.parent.name == "kernels" and (system is WINDOWS or file.stem != "fixed")
        ]
        plain = [file for file in files if file.parent.name != "kernels"]
        commands += [[*compiler, action, *system.kernel_flags.split(), str(file)] for file in kernels]
        for at in range(0, len(plain), FILES_PER_RUN):
            commands.append([*compiler, action, *map(str, plain[at : at + FILES_PER_RUN])])
    return commands


def succeeds(command: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as objects:
        return subprocess.run(command, cwd=objects).returncode == 0


def main(*words: str) -> int:
    with tempfile.TemporaryDirectory() as headers, ThreadPoolExecutor(int(words[-1])) as pool:
        link_library_headers(Path(headers))
        failed = []
        for system in WINDOWS, MACOS:
            if not all([*pool.map(succeeds, commands_for(system, Path(headers), "--all" in words))]):
                failed.append(system.name)
    print(
        f"The code does not compile for {' or '.join(failed)}" if failed else "The code compiles for Windows and macOS"
    )
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
