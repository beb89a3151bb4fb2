"""The `tensoracle-cache` command."""

import argparse
import logging
from argparse import Namespace
from collections.abc import Callable, Sequence
from datetime import timedelta

from tensoracle.cache import display
from tensoracle.cache.cache import Cache
from tensoracle.cache.display import counted
from tensoracle.cache.entries import SHORT_KEY
from tensoracle.cache.prune import PrunePlan, parse_size
from tensoracle.cache.remote import Remote
from tensoracle.core import ArgumentError, frame
from tensoracle.core.frame import Outcome

_ENTRY = "an entry's name, or the start of its key"


def _dir(cache: Cache, options: Namespace) -> Outcome:
    return Outcome({"path": cache.path, "layers": cache.layers}, [str(cache.path)], versioned=False)


def _list(cache: Cache, options: Namespace) -> Outcome:
    if options.remote is not None:
        remote = Remote(options.remote or None, timeout=options.timeout)
        pushed = remote.entries(*options.entries)
        return Outcome({"url": remote.url, "entries": pushed}, display.remote_lines(pushed, remote.url))
    entries = cache.entries(*options.entries)
    lines = () if options.json else display.list_lines(entries, cache.path)
    return Outcome({"path": cache.path, "layers": cache.layers, "entries": entries}, lines)


def _show(cache: Cache, options: Namespace) -> Outcome:
    details = cache.show(options.entry)
    return Outcome(frame.fields_of(details), display.show_lines(details))


def _diff(cache: Cache, options: Namespace) -> Outcome:
    found = cache.diff(options.before, options.after)
    return Outcome({"differences": found}, map(str, found) if found else ["The identities are the same."])


def _verify(cache: Cache, options: Namespace) -> Outcome:
    results = cache.verify(*options.entries)
    problems = [result.problem for result in results if result.problem]
    summary = f"{counted(len(results), 'file', 'files')} checked, {len(problems)} failed"
    return Outcome({"files": results}, [*problems, summary], not problems)


def _carry_out(plan: PrunePlan, options: Namespace, *, all_must_go: bool) -> Outcome:
    if not options.json:
        # Before anything is removed, so that an interrupted prune has still said what it was doing.
        frame.print_lines(display.plan_lines(plan, dry_run=options.dry_run))
    report = None if options.dry_run else plan.apply()
    document = {"dry_run": options.dry_run, "plan": plan, "report": report}
    if report is None:
        excluded = display.outcome_lines("excluded", plan.excluded, plan.path)
        return Outcome(document, [*excluded, "Dry run: nothing changed."])
    failed = report.failed or (all_must_go and report.excluded)
    return Outcome(document, display.report_lines(report, plan.path), not failed)


def _remove(cache: Cache, options: Namespace) -> Outcome:
    return _carry_out(cache.plan_removal(*options.entries), options, all_must_go=True)


def _prune(cache: Cache, options: Namespace) -> Outcome:
    plan = cache.plan_prune(unused_for=options.unused_for, max_size=options.max_size, keep=options.keep)
    return _carry_out(plan, options, all_must_go=False)


def _report_archive(cache: Cache, keys: list[str], verb: str, options: Namespace) -> Outcome:
    names = {entry.key: entry.name for entry in cache.entries()}
    listed = [{"name": names.get(key, ""), "key": key} for key in keys]
    lines = [f"{verb} {entry['name']} {entry['key'][:SHORT_KEY]}" for entry in listed]
    return Outcome({"archive": options.archive, "entries": listed}, [*lines, f"{counted(len(keys))} {verb}"])


def _export(cache: Cache, options: Namespace) -> Outcome:
    if options.triton is not None:
        models = cache.export_triton(
            options.triton, *options.entries, plugins=options.plugin, unchecked=options.unchecked
        )
        lines = [f"exported {model.name} {model.key[:SHORT_KEY]} as {model.plan}" for model in models]
        return Outcome({"repository": options.triton, "entries": models}, lines)
    keys = cache.export_archive(options.archive, *options.entries, plugins=options.plugin)
    return _report_archive(cache, keys, "exported", options)


def _import(cache: Cache, options: Namespace) -> Outcome:
    return _report_archive(cache, cache.import_archive(options.archive), "imported", options)


def _transfer(cache: Cache, options: Namespace) -> Outcome:
    remote = Remote(options.remote, timeout=options.timeout)
    if options.command == "push":
        transfers = remote.push(cache, *options.entries, force=options.force, plugins=options.plugin)
    else:
        transfers = remote.pull(cache, *options.entries, force=options.force)
    lines = display.transfer_lines(transfers, f"{options.command}ed")
    return Outcome({"url": remote.url, "entries": transfers}, lines)


def _days(text: str) -> timedelta:
    try:
        if float(text) >= 0:
            return timedelta(days=float(text))
    except (ValueError, OverflowError):
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of days, such as 30 or 0.5")


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of entries, such as 2")
    return int(text)


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ArgumentError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    # It is accepted before and after the command's name, so neither place may supply a default.
    shared = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    shared.add_argument("--cache-dir", metavar="DIR", help="the cache; by default the one that an open uses")
    parser = frame.make_parser(
        "tensoracle-cache", "List, verify, prune and ship cached engines.", parents=[shared]
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(
        name: str, action: Callable[[Cache, Namespace], Outcome], summary: str
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name, help=summary, description=summary, parents=[shared], allow_abbrev=False
        )
        frame.add_shared_flags(command)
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
    rule.add_argument("--keep", type=_count, metavar="N", help="keep the N last built of each name")
    for command in (remove, prune):
        command.add_argument("--dry-run", action="store_true", help="print the plan, and change nothing")

    export = add("export", _export, "write entries to one checksummed archive, or for Triton")
    form = export.add_mutually_exclusive_group(required=True)
    form.add_argument("-o", "--output", dest="archive", metavar="FILE", help="the archive")
    form.add_argument("--triton", metavar="DIR", help="a model repository for Triton Inference Server")
    export.add_argument(
        "--unchecked", action="store_true", help="for Triton, take an entry whose check has not run here"
    )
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


def _execute(options: Namespace) -> Outcome:
    outcome: Outcome = options.action(Cache(options.cache_dir), options)
    return outcome


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv, Namespace(cache_dir=None))
    return frame.run(parser, options, _execute, level=logging.WARNING, compact=True)
