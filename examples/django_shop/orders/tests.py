from django.core import mail
from django.test import TestCase
from shop.jobs import jobs

from .models import Order


def setUpModule():
    jobs.use("sync://")


class OrderTests(TestCase):
    def test_an_order_gets_its_receipt_after_the_commit(self):
        with self.captureOnCommitCallbacks(execute=True):
            self.client.post("/orders", {"email": "ada@example.com"})
            self.assertEqual(mail.outbox, [])
        self.assertEqual([each.to for each in mail.outbox], [["ada@example.com"]])
        self.assertTrue(Order.objects.get().has_receipt)
