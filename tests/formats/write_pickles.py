"""Write what a user could have pickled with a release. Samples that exist are never written again.

Run it as write.py says, with the oldest numpy that we support:

    PYTHONPATH=RELEASE:CHECKOUT python -m tests.formats.write_pickles
"""

import json
import pickle

import shmvec
from tests.formats import objects

if __name__ == "__main__":
    print(f"Writing with {shmvec.__file__}")
    folder = objects.PICKLES / shmvec.__version__
    folder.mkdir(parents=True, exist_ok=True)
    for name, (make, needs) in objects.OBJECTS.items():
        file = folder / f"{name}.pickle"
        if needs in (*shmvec.__all__, *shmvec.wrappers.__all__) and not file.exists():
            value = make()
            text = json.dumps(objects.described(value), separators=(",", ":"))
            file.with_suffix(".json").write_text(text + "\n")
            file.write_bytes(pickle.dumps(value, 4))
            print(f"{file.name}: {file.stat().st_size:,} bytes")
