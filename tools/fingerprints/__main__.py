from samebits_conformance import fingerprints
from tools.fingerprints import text

fingerprints.FILE.write_text(text(), "utf-8")
