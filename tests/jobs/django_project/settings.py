import os

SECRET_KEY = "test"
INSTALLED_APPS = ["django_project.notes"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": os.environ["PGDATABASE"],
        "CONN_MAX_AGE": None,
    }
}
LOGGING = {"version": 1}  # which disables the loggers that exist already
