def pytest_configure(config):
    # pytest-xdist declares this too, but the tests also run without it.
    config.addinivalue_line("markers", "xdist_group(name): tests that should share a process")
