"""A Django shop that mails each receipt from a background job. In this folder:

    export DJANGO_SETTINGS_MODULE=shop.settings
    python manage.py migrate
    python manage.py runserver &
    curl -d email=ada@example.com localhost:8000/orders
    batchsender work shop.jobs:jobs    # prints the mail

    python manage.py test

It needs `django` and the extra `cli`. BATCHSENDER_URL names another queue. With PGDATABASE and
libpq's other variables, and with `psycopg` installed, it keeps its orders in PostgreSQL.
"""

import os

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
    execute_from_command_line()
