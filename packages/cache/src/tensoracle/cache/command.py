"""The `tensoracle-cache` command."""

import argparse
from argparse import Namespace
from collections.abc import Callable, Sequence
from datetime import timedelta

from tensoracle.cache import display
from tensoracle.cache.cache import Cache
from tensoracle.cache.display import counted, print_json, print_lines
from tensoracle.cache.entries import SHORT_KEY
from tensoracle.cache.prune import PrunePlan, PruneReport, parse_size
from tensoracle.cache.remote import Remote
from tensoracle.core import ArgumentError, __version__
from tensoracle.core.terminal import DONE, FAILED, run_command

_ENTRY = "an entry's name, or the start of its key"


def _dir(cache: Cache, options: Namespace) -> int:
    if options.json:
        print_json({"path": cache.path, "layers": cache.layers})
    else:
        print_lines([str(cache.path)])
    return DONE


def _list_remote(remote: Remote, options: Namespace) -> int:
    entries = remote.entries(*options.entries)
    if options.json:
        print_json({"url": remote.url, "entries": entries})
    else:
        print_lines(display.remote_lines(entries, remote.url))
    return DONE


def _list(cache: Cache, options: Namespace) -> int:
    if options.remote is not None:
        return _list_remote(Remote(options.remote or None, timeout=options.timeout), options)
    entries = cache.entries(*options.entries)
    if options.json:
        print_json({"path": cache.path, "layers": cache.layers, "entries": entries})
    else:
        print_lines(display.list_lines(entries, cache.path))
    return DONE


def _show(cache: Cache, options: Namespace) -> int:
    details = cache.show(options.entry)
    print_json(details) if options.json else print_lines(display.show_lines(details))
    return DONE


def _diff(cache: Cache, options: Namespace) -> int:
    found = cache.diff(options.before, options.after)
    if options.json:
        print_json({"differences": found})
    else:
        print_lines(map(str, found) if found else ["The identities are the same."])
    return DONE


def _verify(cache: Cache, options: Namespace) -> int:
    results = cache.verify(*options.entries)
    problems = [result.problem for result in results if result.problem]
    if options.json:
        print_json({"files": results})
    else:
        print_lines([*problems, f"{counted(len(results), 'file', 'files')} checked, {len(problems)} failed"])
    return FAILED if problems else DONE


def _carry_out(plan: PrunePlan, options: Namespace) -> PruneReport | None:
    if not options.json:
        print_lines(display.plan_lines(plan, dry_run=options.dry_run))
    report = None if options.dry_run else plan.apply()
    if options.json:
        print_json({"dry_run": options.dry_run, "plan": plan, "report": report})
    elif report is None:
        print_lines(
            [*display.outcome_lines("excluded", plan.excluded, plan.path), "Dry run: nothing changed."]
        )
    else:
        print_lines(display.report_lines(report, plan.path))
    return report


def _remove(cache: Cache, options: Namespace) -> int:
    report = _carry_out(cache.plan_removal(*options.entries), options)
    return FAILED if report and (report.failed or report.excluded) else DONE


def _prune(cache: Cache, options: Namespace) -> int:
    report = _carry_out(cache.plan_prune(unused_for=options.unused_for, max_size=options.max_size), options)
    return FAILED if report and report.failed else DONE


def _report_archive(cache: Cache, keys: list[str], verb: str, options: Namespace) -> int:
    names = {entry.key: entry.name for entry in cache.entries()}
    listed = [{"name": names.get(key, ""), "key": key} for key in keys]
    if options.json:
        print_json({"archive": options.archive, "entries": listed})
    else:
        lines = [f"{verb} {entry['name']} {entry['key'][:SHORT_KEY]}" for entry in listed]
        print_lines([*lines, f"{counted(len(keys))} {verb}"])
    return DONE


def _export(cache: Cache, options: Namespace) -> int:
    keys = cache.export_archive(options.archive, *options.entries, plugins=options.plugin)
    return _report_archive(cache, keys, "exported", options)


def _import(cache: Cache, options: Namespace) -> int:
    return _report_archive(cache, cache.import_archive(options.archive), "imported", options)


def _transfer(cache: Cache, options: Namespace) -> int:
    remote = Remote(options.remote, timeout=options.timeout)
    if options.command == "push":
        transfers = remote.push(cache, *options.entries, force=options.force, plugins=options.plugin)
    else:
        transfers = remote.pull(cache, *options.entries, force=options.force)
    if options.json:
        print_json({"url": remote.url, "entries": transfers})
    else:
        print_lines(display.transfer_lines(transfers, f"{options.command}ed"))
    return DONE


def _days(text: str) -> timedelta:
    try:
        if float(text) >= 0:
            return timedelta(days=float(text))
    except (ValueError, OverflowError):
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of days, such as 30 or 0.5")


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ArgumentError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    # These are accepted before and after the command's name, so neither place may supply a default.
    shared = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    shared.add_argument("--cache-dir", metavar="DIR", help="the cache; by default the one that an open uses")
    shared.add_argument("--json", action="store_true", help="print the result as JSON")
    parser = argparse.ArgumentParser(
        prog="tensoracle-cache", description="List, verify, prune and ship cached engines.", parents=[shared]
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, action: Callable[[Cache, Namespace], int], summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name, help=summary, description=summary, parents=[shared], allow_abbrev=False
        )
        command.set_defaults(action=action)
        return command

    add("dir", _dir, "print the cache folder")
    listing = add("list", _list, "list the entries")
    listing.add_argument("entries", nargs="*", metavar="ENTRY", help=_ENTRY)
    show = add("show", _show, "print an entry's identity, inputs and outputs, and build facts")
    show.add_argument("entry", metavar="ENTRY", help=f"{_ENTRY}, or an engine file")
    diff = add("diff", _diff, "print the fields in which two entries differ")
    diff.add_argument("before", metavar="A", help=f"{_ENTRY}, or an engine file")
    diff.add_argument("after", metavar="B", help="another")
    verify = add("verify", _verify, "check every byte of some entries, or of all")
    verify.add_argument("entries", nargs="*", metavar="ENTRY", help=f"{_ENTRY}, or an engine file")
    remove = add("remove", _remove, "remove entries, with their side files")
    remove.add_argument("entries", nargs="+", metavar="ENTRY", help=_ENTRY)
    prune = add("prune", _prune, "remove the least recently used entries, and leftovers")
    rule = prune.add_mutually_exclusive_group(required=True)
    rule.add_argument("--unused-for", type=_days, metavar="DAYS", help="remove what was not used for so long")
    rule.add_argument(
        "--max-size", type=_size, metavar="SIZE", help="shrink to this: 10GiB, 10GB, 500m, 1.5 G"
    )
    for command in (remove, prune):
        command.add_argument("--dry-run", action="store_true", help="print the plan, and change nothing")

    export = add("export", _export, "write entries to one checksummed archive")
    export.add_argument("-o", "--output", dest="archive", required=True, metavar="FILE", help="the archive")
    importing = add("import", _import, "verify an archive, and add its entries")
    importing.add_argument("archive", metavar="FILE", help="an archive from export")
    push = add("push", _transfer, "upload entries to the remote")
    pull = add("pull", _transfer, "download entries from the remote")
    for command in (export, push, pull):
        choice = command.add_mutually_exclusive_group(required=True)
        choice.add_argument("entries", nargs="*", default=[], metavar="ENTRY", help=_ENTRY)
        choice.add_argument("--all", action="store_true", help="every entry")
    for command in (export, push):
        command.add_argument(
            "--plugin", action="append", default=[], metavar="PATH", help="a plugin library that has moved"
        )
    listing.add_argument(
        "--remote", nargs="?", const="", metavar="URL", help="list the remote; by default TENSORACLE_REMOTE"
    )
    for command in (push, pull):
        command.add_argument("--remote", metavar="URL", help="by default TENSORACLE_REMOTE")
        command.add_argument("--force", action="store_true", help="replace what is already there")
    for command in (listing, push, pull):
        command.add_argument("--timeout", type=float, metavar="SECONDS", help="for one request to the remote")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv, Namespace(cache_dir=None, json=False))
    return run_command(parser.prog, lambda: options.action(Cache(options.cache_dir), options))
