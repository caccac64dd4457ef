from django.core.mail import send_mail
from shop.jobs import jobs

from .models import Order


@jobs.job
def send_receipt(order_id: int, subject: str) -> None:
    order = Order.objects.get(pk=order_id)
    if not order.has_receipt:  # A job may run more than once.
        send_mail(subject, f"We have your order {order.pk}.", "shop@example.com", [order.email])
        order.has_receipt = True
        order.save(update_fields=["has_receipt"])
