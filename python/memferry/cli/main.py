"""The command's arguments and its exit. Each subcommand loads its own modules, so that help is quick."""

import enum
import os
import re
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

import memferry
from memferry.base import to_bytes

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Data = Annotated[Path, typer.Option(help="The folder for generated data, on the disk to be measured.")]
Scale = Annotated[
    float, typer.Option(min=0.001, max=1000, help="The TPC-H scale factor; other data follows it.")
]
Rounds = Annotated[int, typer.Option(min=1, help="How many times each contender is timed.")]
Source = Annotated[str, typer.Argument(metavar="[IN]", help="A file, or - for standard input.")]
Threads = Annotated[int | None, typer.Option(min=1, help="By default, one for each core.")]
Force = Annotated[bool, typer.Option("--force", "-f", help="Replace OUT, and allow a frame on a terminal.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress and no summary.")]
TlsAuthority = Annotated[
    str | None, typer.Option(metavar="FILE", help="The cluster's certificate authority.")
]
TlsCert = Annotated[str | None, typer.Option(metavar="FILE", help="The certificate of this end.")]
TlsKey = Annotated[str | None, typer.Option(metavar="FILE", help="Its key, unless that file holds it too.")]
Timeout = Annotated[float, typer.Option(min=0.1, help="The seconds in which the scheduler must answer.")]
Pocl = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        envvar="MEMFERRY_POCL",
        help="PoCL-Remote's prefix. By default, that of pocld on the PATH.",
    ),
]
DATA = Path("memferry-data")


class OutputFormat(enum.StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"memferry {memferry.__version__}")
        raise typer.Exit


def _checked_size(text: str | None) -> str | None:
    try:
        return text if text is None else str(to_bytes(text, "it"))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


@app.callback()
def memferry_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Bring data to fast memory just before code needs it."""


@app.command()
def probe(
    measure: Annotated[
        bool, typer.Option("--measure", help="Time this machine and store its profile.")
    ] = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say how each copy would go, whether to prefetch, and why.")
    ] = False,
    as_json: Json = False,
    cluster: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="List the devices of this scheduler's workers instead."),
    ] = None,
    tls_ca_file: TlsAuthority = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    timeout: Timeout = 10,
) -> None:
    """Show this machine's places, engines and routes."""
    if cluster is not None:
        if measure or explain:
            raise typer.BadParameter("it takes no --measure or --explain", param_hint="--cluster")
        from memferry.cli.cluster import list_devices

        list_devices(cluster, (tls_ca_file, tls_cert, tls_key), timeout, as_json=as_json)
        return
    from memferry.cli import probe

    probe.run(measure=measure, explain=explain, as_json=as_json)


@app.command()
def worker(
    address: Annotated[
        str, typer.Argument(metavar="ADDRESS", help="The scheduler's, as in tcp://head:8786.")
    ],
    host: Annotated[
        str | None,
        typer.Option(help="The address to listen on, by default loopback. Whoever reaches it can run code."),
    ] = None,
    threads: Threads = None,
    memory_limit: Annotated[
        str | None,
        typer.Option(metavar="SIZE", callback=_checked_size, help="By default, its threads' share."),
    ] = None,
    tls_ca_file: TlsAuthority = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    timeout: Timeout = 10,
) -> None:
    """Offer this machine's devices to a Dask scheduler."""
    from memferry.cli.cluster import work

    work(address, host, threads, memory_limit, (tls_ca_file, tls_cert, tls_key), timeout)


@app.command()
def query(
    sql: Annotated[
        str, typer.Argument(metavar="SQL", help="It may name files in quotes: from 'logs/*.arrow'.")
    ],
    table: Annotated[
        list[str] | None,
        typer.Option(
            "--table", "-t", metavar="NAME=PATH", help="A file, glob or folder. Repeat a name to add more."
        ),
    ] = None,
    output_format: Annotated[
        OutputFormat | None, typer.Option("--format", help="By default a table, or as --output's name says.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Stream to this .parquet, .arrow, .csv or .json file."),
    ] = None,
    escape_formulas: Annotated[
        bool, typer.Option("--escape-formulas", help="Make CSV safe to open in a spreadsheet.")
    ] = False,
    budget: Annotated[
        str | None, typer.Option(metavar="SIZE", callback=_checked_size, help="Bound memory, as in 1GiB.")
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Show columns, bytes, routes and why; run nothing.")
    ] = False,
    trace: Annotated[
        Path | None, typer.Option(help="Write a Perfetto timeline of copies and compute.")
    ] = None,
) -> None:
    """Run SQL on Arrow, Feather, Parquet, CSV or JSON files."""
    paths: dict[str, list[str]] = {}
    for entry in table or ():
        name, _, path = entry.partition("=")
        if not name or not path:
            raise typer.BadParameter(f"{entry!r} is not NAME=PATH", param_hint="--table")
        paths.setdefault(name, []).append(path)
    if output and output_format is OutputFormat.TABLE:
        raise typer.BadParameter(
            "a table is for the screen; use csv or json with --output", param_hint="--format"
        )
    if explain and (output or trace):
        raise typer.BadParameter(
            "it runs nothing, so it takes no --output or --trace", param_hint="--explain"
        )
    from memferry.cli import query

    tables = {name: files[0] if len(files) == 1 else files for name, files in paths.items()}
    if explain:
        query.explain(sql, tables, budget, as_json=output_format is OutputFormat.JSON)
    else:
        query.run(sql, tables, output_format, output, budget, trace, escape_formulas=escape_formulas)


@app.command()
def pack(
    source: Source = "-",
    target: Annotated[str | None, typer.Argument(metavar="[OUT]", help="By default IN.mfz.")] = None,
    codec: Annotated[
        str, typer.Option(help="842, lz4, zstd, raw or auto; with a level, as in zstd:9.")
    ] = "auto",
    shuffle: Annotated[
        int | None,
        typer.Option(min=0, max=255, metavar="WIDTH", help="Regroup the bytes of numbers this wide."),
    ] = None,
    chunk_size: Annotated[
        str, typer.Option(metavar="SIZE", callback=_checked_size, help="The least that a read decodes.")
    ] = "64KiB",
    threads: Threads = None,
    force: Force = False,
    quiet: Quiet = False,
) -> None:
    """Compress a file or a pipe into a seekable frame. The input is kept."""
    from memferry.cli import pack

    try:
        pack.check_options(codec, chunk_size)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    pack.pack(source, target, codec, shuffle or 0, chunk_size, pack.Manner(threads, force, quiet))


@app.command()
def unpack(
    source: Source = "-",
    target: Annotated[str | None, typer.Argument(metavar="[OUT]", help="By default IN less .mfz.")] = None,
    test: Annotated[bool, typer.Option("--test", "-t", help="Check all of it, and write nothing.")] = False,
    threads: Threads = None,
    force: Force = False,
    quiet: Quiet = False,
) -> None:
    """Give back what was packed, byte for byte. The input is kept."""
    if test and target is not None:
        raise typer.BadParameter("it writes nothing, so it takes no OUT", param_hint="--test")
    from memferry.cli import pack

    pack.unpack(source, os.devnull if test else target, pack.Manner(threads, force, quiet))


@app.command()
def bench(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="Such as query, stream, alloc or flow. By default all."),
    ] = None,
    as_json: Json = False,
    plot: Annotated[Path | None, typer.Option(help="Save a chart, as .png, .svg or .pdf.")] = None,
    data: Data = DATA,
    scale: Scale = 2,
    rounds: Rounds = 5,
    only: Annotated[
        str, typer.Option(metavar="REGEX", help="Show only these cases; cluster, tpch and vlink skip others.")
    ] = "",
    machine: Annotated[Path | None, typer.Option(help="For vlink: a file of the model's settings.")] = None,
    changes: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="NAME=VALUE", help="For vlink: a setting. Several values make a sweep."
        ),
    ] = None,
    queue: Annotated[list[str] | None, typer.Option(help="For vlink: run only this kind of queue.")] = None,
    trace: Annotated[Path | None, typer.Option(help="For vlink: write each message for Perfetto.")] = None,
) -> None:
    """Time memferry beside its peers."""
    from memferry.cli import bench

    if unknown := [name for name in names or () if name not in bench.NAMES]:
        raise typer.BadParameter(f"no bench is named {unknown[0]!r}; there are {', '.join(bench.NAMES)}")
    if plot and plot.suffix not in (".png", ".svg", ".pdf"):
        raise typer.BadParameter("end its name in .png, .svg or .pdf", param_hint="--plot")
    try:
        re.compile(only)
    except re.error as error:
        raise typer.BadParameter(str(error), param_hint="--only") from None
    model = bench.ModelOptions(machine, tuple(changes or ()), tuple(queue or ()), trace)
    if model != bench.ModelOptions() and names != ["vlink"]:
        raise typer.BadParameter("--machine, --set, --queue and --trace are for `bench vlink` alone")
    settings = bench.Settings(data, scale, rounds, only, model)
    bench.run(names or bench.NAMES, settings, as_json=as_json, plot=plot)


@app.command()
def demo(data: Data = DATA, scale: Scale = 2, rounds: Rounds = 3) -> None:
    """Run TPC-H queries on cold files through memferry and its peers, and save a chart."""
    from memferry.cli import bench

    bench.demo(bench.Settings(data, scale, rounds))


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[
        list[str], typer.Argument(metavar="PROGRAM ...", help="The program and its arguments.")
    ],
    place: Annotated[
        str, typer.Option(help="Where its heap goes. Several, with commas, take pages in turn.")
    ],
    capacity: Annotated[
        str | None, typer.Option(callback=_checked_size, help="The most that each process may hold there.")
    ] = None,
    spill_to: Annotated[
        str | None, typer.Option(help="Where blocks go past the capacity. With it, a full node spills too.")
    ] = None,
) -> None:
    """Run an unchanged program with its heap at a place."""
    from memferry.cli import run

    run.run(command, place, capacity, spill_to)


@app.command()
def serve_opencl(
    host: Annotated[
        str, typer.Option(help="The address to listen on. Whoever reaches it can run code.")
    ] = "127.0.0.1",
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="By default 10990; 0 picks one.")] = None,
    pocl: Pocl = None,
) -> None:
    """Offer this machine's OpenCL devices to `memferry run-opencl`."""
    from memferry.cli import remote_opencl

    remote_opencl.serve(host, port, pocl)


@app.command(context_settings={"allow_interspersed_args": False})
def run_opencl(
    command: Annotated[
        list[str], typer.Argument(metavar="PROGRAM ...", help="The program and its arguments.")
    ],
    server: Annotated[
        str, typer.Option(metavar="HOST[:PORT]", help="Where `memferry serve-opencl` listens.")
    ] = "127.0.0.1",
    device: Annotated[
        list[int] | None,
        typer.Option(min=0, metavar="N", help="Which of its devices, by default 0. Repeat it for more."),
    ] = None,
    codec: Annotated[
        str, typer.Option(help="842, lz4, zstd, raw or auto; with a level, as in zstd:9.")
    ] = "auto",
    pocl: Pocl = None,
    timeout: Annotated[
        float, typer.Option(min=1, max=86400, help="The seconds for which the server may be silent.")
    ] = 10,
) -> None:
    """Run an unchanged OpenCL program on another machine's devices."""
    from memferry.cli import remote_opencl
    from memferry.cluster.relay.near import parse_address
    from memferry.cluster.transfer.chooser import check_codec

    try:
        address, codec = parse_address(server), check_codec(codec)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    raise typer.Exit(remote_opencl.run(command, address, device or [0], codec, pocl, timeout))


def main() -> None:
    try:
        sys.exit(_run())
    except (BrokenPipeError, SystemExit) as ending:
        # Typer and Rich each turn a closed pipe into an exit with status 1.
        if not any(isinstance(error, BrokenPipeError) for error in (ending, ending.__context__)):
            raise
    # The reader has had enough, as `head` has. The signal is ignored until now so that files are cleaned up.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.raise_signal(signal.SIGPIPE)
    os._exit(128 + signal.SIGPIPE)  # If the signal is blocked.


def _run() -> int | None:
    try:
        status: int | None = app(prog_name="memferry", standalone_mode=False)
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except (KeyboardInterrupt, typer.Abort):
        status = 128 + signal.SIGINT
    except typer.TyperException as error:
        status = _complain(error.format_message(), 2) if sys.argv[1:] else _show_help(error)
    except ModuleNotFoundError as error:
        extra = "cluster" if error.name in ("dask", "distributed", "psutil", "xxhash") else "bench"
        status = _complain(f"{error}; install memferry[{extra}]", 1)
    except (OSError, ValueError, MemoryError) as error:
        # A refused allocation says nothing in Python, and only its type in C++.
        status = _complain(re.sub(r"^\[Errno \d+\] |^std::bad_alloc$", "", str(error)) or "out of memory", 1)
        try:
            sys.stdout.flush()
        except OSError:  # The flush at exit would complain again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return status


def _show_help(error: typer.TyperException) -> int:
    print(error.format_message(), file=sys.stderr)
    return 2


def _complain(message: str, status: int) -> int:
    # DuckDB goes on to quote the query, with a caret under the fault.
    cause = re.split(r"\n+LINE \d+:", message)[0]
    print("memferry:", " ".join(line.strip() for line in cause.splitlines() if line.strip()), file=sys.stderr)
    return status
