"""A Django project for test_django.py, which runs it in processes of its own."""
