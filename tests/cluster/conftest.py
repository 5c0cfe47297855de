from rankproof.testing import plugin


def pytest_configure(config):
    """A checkout that is only on the path has no entry point to load the plugin by."""
    if not config.pluginmanager.is_registered(plugin):
        config.pluginmanager.register(plugin)
