# Run recipes as `./dev just RECIPE`, which puts the tools and the pinned checkers on PATH.

# Run every test
test: fixtures imitated
    pytest -q -n auto -m "not fixture"

# Run the end-to-end cases
fixtures:
    printf '%s\0' tests/fixtures/*/* | xargs -0 -n1 -P8 python tests/run_fixture.py

# Run them with the tools imitating other systems; see tests/support/imitation.py
imitated systems="bsd,nfs":
    FIXTURE_IMITATE={{systems}} just fixtures

# Run a few stacks, nq and lq under gVisor; `test` includes these
gvisor:
    pytest -q -n auto tests/project -k gvisor

# Check style, the types for each system, and the layers of imports
lint:
    ruff check
    ruff format --check
    for system in linux darwin freebsd; do MYPYPATH="$(python -c 'import sys; print(sys.prefix)')/links" mypy --platform $system --cache-dir .mypy_cache/$system || exit; done
    python tests/project/check_layers.py

# Fix what ruff can, and format
fmt:
    ruff check --fix-only
    ruff format

# Write the man pages from the help texts and docs/
docs:
    python -m manual

# Build the suite's sdist and wheel in dist/
dist:
    uv build

# Run the tests again and again, until they fail
detect-flaky-tests:
    retry -c 0 -- just test

# Time a pipx install beside its peers; name groups (see --help) to run only those
bench *arguments:
    python -m bench {{arguments}}

# Stress the suite, or the parts named; each random test takes STRESS_SECONDS (60) and follows STRESS_SEED (1)
stress *parts="scale crowd idle chaos fuzz":
    pytest -v -s --tb=short $(printf 'bench/stress/test_%s.py ' {{parts}})
