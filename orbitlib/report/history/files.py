"""The input files in which a run differs from the one before."""

from __future__ import annotations

from orbitlib.report.commands import literal, query_command, run_table
from orbitlib.report.sampling import SCANNED_VALUES
from orbitlib.report.tables import Row, RunTables
from orbitlib.store.layout import Run

CHANGES = ("added", "removed", "rejected", "replaced", "relabelled", "renamed")
_PAIRINGS = (
    ("relabelled", "path, content"),
    ("renamed", "content, label"),
    ("relabelled", "content"),
    ("replaced", "path"),
)
"""What a file that went and one that came must share to be the same, the surest first."""


def changed_images(tables: RunTables, before: Run, limit: int) -> Row:
    for name, run in (("old_files", before), ("new_files", tables.run)):
        tables.of(run).use("lyapunov").connection.execute(
            f"""
            CREATE OR REPLACE TEMP TABLE {name} AS
            SELECT path, label, coalesce(sha256, path) AS content FROM lyapunov
            """
        )
    old, new = (
        f"SELECT path, label, sha256 FROM {run_table('lyapunov', run)}"
        for run in (before, tables.run)
    )
    sql = (
        f"SELECT 'before' AS run, * FROM ({old} EXCEPT {new}) UNION ALL "
        f"SELECT 'after', * FROM ({new} EXCEPT {old}) ORDER BY path"
    )
    return _changes(tables, limit) | {"query": query_command(tables.store, sql)}


def changed_clouds(tables: RunTables, before: Run, limit: int) -> Row:
    """A cloud's files are known by its stored points, so `counts` is None where those cannot tell.

    Without coordinates, a file counts as replaced only if it has another number of points.
    """
    if before.fingerprint and before.fingerprint == tables.run.fingerprint:
        return {"counts": {}, "files": [], "labels": []}
    runs = {"old_files": before, "new_files": tables.run}
    first = "SELECT len(coordinates) AS width FROM points LIMIT 1"
    widths = [tables.of(run).use("points").rows(first) for run in runs.values()]
    if not all(widths):
        return {"counts": None, "files": [], "labels": []}
    old, new = (rows[0]["width"] for rows in widths)
    is_read = old and old == new and new * (tables.run.rows or 0) <= SCANNED_VALUES
    for name, run in runs.items():
        tables.of(run).use("points").connection.execute(
            f"""
            CREATE OR REPLACE TEMP TABLE {name} AS
            SELECT source AS path, sum(hash(row, label))::TEXT AS label,
                   count(*) || ' ' || {"sum(hash(row, coordinates))" if is_read else "source"}
                       AS content
            FROM points GROUP BY source
            """
        )
    found = _changes(tables, limit)
    if not (is_read or found["counts"]):
        found["counts"] = None
    for file in found["files"]:  # these were hashes of all of a file's labels
        file["label"] = file["old_label"] = None
    both = ", ".join(
        f"count(*) FILTER (run_id = {literal(run.run_id)}) AS {name}"
        for name, run in (("before", before), ("after", tables.run))
    )
    sql = f"SELECT source, {both} FROM points_history WHERE job = '{before.job}' GROUP BY source"
    return found | {"labels": [], "query": query_command(tables.store, sql)}


def _changes(tables: RunTables, limit: int) -> Row:
    """Of `old_files` and `new_files`: `counts` by change, some `files` of each, and the `labels`
    that they touch."""
    execute = tables.use("rejects").connection.execute
    execute(
        """
        CREATE OR REPLACE TEMP TABLE went AS
            SELECT row_number() OVER () AS id, * FROM (FROM old_files EXCEPT ALL FROM new_files);
        CREATE OR REPLACE TEMP TABLE came AS
            SELECT row_number() OVER () AS id, * FROM (FROM new_files EXCEPT ALL FROM old_files);
        CREATE OR REPLACE TEMP TABLE paired (change TEXT, old_id BIGINT, new_id BIGINT);
        """
    )
    for change, keys in _PAIRINGS:
        # Copies of one file pair off one to one.
        turn = f"row_number() OVER (PARTITION BY {keys} ORDER BY path, label) AS turn"
        same = " AND ".join(f"a.{key} IS NOT DISTINCT FROM b.{key}" for key in keys.split(", "))
        execute(
            f"""
            INSERT INTO paired SELECT '{change}', a.id, b.id
            FROM (SELECT *, {turn} FROM went ANTI JOIN paired ON id = old_id) a
            JOIN (SELECT *, {turn} FROM came ANTI JOIN paired ON id = new_id) b
            ON {same} AND a.turn = b.turn
            """
        )
    execute(
        """
        CREATE OR REPLACE TEMP TABLE changes AS
        SELECT change, b.path, b.label, a.path AS old_path, a.label AS old_label
        FROM paired JOIN went a ON a.id = old_id JOIN came b ON b.id = new_id
        UNION ALL
        SELECT 'added', path, label, path, label FROM came ANTI JOIN paired ON id = new_id
        UNION ALL
        SELECT if(path IN (SELECT source FROM rejects WHERE reason NOT LIKE 'missing%'),
                  'rejected', 'removed'), path, label, path, label
        FROM went ANTI JOIN paired ON id = old_id
        """
    )
    counts = dict(execute("SELECT change, count(*) FROM changes GROUP BY change").fetchall())
    files = tables.rows(
        """
        FROM changes QUALIFY row_number() OVER (PARTITION BY change ORDER BY path, label) <= $n
        ORDER BY list_position($order, change), path, label
        """,
        n=max(1, limit // max(len(counts), 1)),
        order=list(CHANGES),
    )
    labels = tables.rows(
        """
        SELECT label, count(*) AS files
        FROM (SELECT unnest(if(label IS DISTINCT FROM old_label, [label, old_label], [label]))
                     AS label FROM changes WHERE change != 'renamed')
        GROUP BY label
        """
    )
    counts = {change: counts[change] for change in CHANGES if change in counts}
    return {"counts": counts, "files": files, "labels": labels}
