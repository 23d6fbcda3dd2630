"""Commands that the page offers for pasting into a shell, with a user's text safely quoted."""

from __future__ import annotations

import re
import shlex

from orbitlib.store.layout import Run, Store


def query_command(store: Store, sql: str) -> str:
    return f"orbit query {shlex.quote(str(store.root))} --format csv {_argument(sql)}"


def run_table(table: str, run: Run) -> str:
    """`TABLE WHERE …` for the rows that the page shows, which still holds after later runs."""
    rows = f"{table}_history WHERE run_id = {literal(run.run_id)}"
    if run.checkpoint is None:
        return rows
    return f"{rows} AND (checkpoint IS NULL OR checkpoint = {literal(run.checkpoint)})"


def literal(text: str) -> str:
    """Text as a SQL literal. A control character would not survive copying, so it becomes chr()."""
    quoted = text.replace("'", "''")
    return "'" + re.sub(r"[\x00-\x1f\x7f]", lambda m: f"' || chr({ord(m[0])}) || '", quoted) + "'"


def _argument(sql: str) -> str:
    """SQL as one shell word. Double quotes read best, unless the shell would expand it."""
    return shlex.quote(sql) if re.search(r'["$`\\!]', sql) else f'"{sql}"'
