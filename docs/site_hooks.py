"""Puts the examples, the plugins' pages and the changelog into the site.

The pages link to those by their paths in the repository, so that they also read as plain files.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
OUTSIDE = ("CHANGELOG.md", "plugins/*/README.md", "examples/**/*.*")
LANGUAGES = {".py": "python", ".yaml": "yaml", ".slurm": "bash"}
FOLDER = "repository/"


def place_in_site(path):
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return FOLDER + path.removesuffix(".md") + ".md"


def on_files(files, config):
    for file in (file for pattern in OUTSIDE for file in sorted(ROOT.glob(pattern))):
        path = file.relative_to(ROOT).as_posix()
        if file.suffix in LANGUAGES:
            text = f"# {path}\n\n```{LANGUAGES[file.suffix]}\n{file.read_text()}```\n"
        elif file.suffix == ".md":
            text = file.read_text()
        else:
            continue
        files.append(File.generated(config, place_in_site(path), content=text))
    return files


def on_page_markdown(markdown, page, config, files):
    uri = page.file.src_uri
    path = uri.removeprefix(FOLDER) if uri.startswith(FOLDER) else f"docs/{uri}"

    def moved(link):
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), link[0]))
        return posixpath.relpath(place_in_site(target), posixpath.dirname(uri))

    return re.sub(r"(?<=\]\()[\w./-]+\.\w+(?=[#)])", moved, markdown)
