"""Export results in other tools' layouts."""

import logging
from pathlib import Path

from tiif_ray.errors import InputError
from tiif_ray.report.exports.benchmarks import export_dpg, export_geneval
from tiif_ray.report.exports.official import export_official
from tiif_ray.report.exports.tables import export_csv
from tiif_ray.results import Results
from tiif_ray.utils.paths import is_uri, resolve_path
from tiif_ray.utils.text_io import translate_write_errors

log = logging.getLogger(__name__)

_EXPORTERS = {
    "official": export_official,
    "csv": export_csv,
    "geneval": export_geneval,
    "dpg": export_dpg,
}


def export_results(results: Results, layout: str, directory: str) -> bool:
    """Export the available results and log what is missing. Return whether nothing is missing."""
    if is_uri(directory) or Path(resolve_path(directory)).is_file():
        raise InputError(f"{directory}: not a local directory. Export to one.")
    with translate_write_errors(directory):
        problems = _EXPORTERS[layout](results, Path(resolve_path(directory)))
    for problem in problems:
        log.warning("%s", problem)
    log.info("Wrote %s", directory)
    return not problems
