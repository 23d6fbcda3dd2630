"""The inputs that a run left out, by the kind of reason."""

from __future__ import annotations

from orbitlib.report.commands import literal, query_command, run_table
from orbitlib.verdict.run_tables import Row, RunTables

_KINDS = 50
_LONGEST = 200


def describe_rejects(tables: RunTables) -> list[Row]:
    """The commonest kinds, each with three examples and the command that lists all of it.

    `kinds` counts the kinds, those left out too.
    """
    kinds = tables.use("rejects").rows(
        f"""
        SELECT left(split_part(coalesce(reason, 'unknown'), ': ', 1), {_LONGEST}) AS kind,
               count(*) AS count, count(*) OVER () AS kinds,
               min_by({{'source': source, 'row': row, 'reason': left(reason, 300)}},
                      (source, row), 3) AS examples
        FROM (SELECT DISTINCT source, row, reason FROM rejects)
        GROUP BY kind ORDER BY count DESC, kind LIMIT {_KINDS}
        """
    )
    listing = f"SELECT DISTINCT source, row, reason FROM {run_table('rejects', tables.run)}"
    for row in kinds:
        sql = f"{listing} AND {_is_of(row['kind'])} ORDER BY ALL"
        row["query"] = query_command(tables.store, sql)
    return kinds


def _is_of(kind: str) -> str:
    reason = "coalesce(reason, 'unknown')" if kind == "unknown" else "reason"
    if len(kind) == _LONGEST:
        return f"starts_with(reason, {literal(kind)})"
    return f"split_part({reason}, ': ', 1) = {literal(kind)}"
