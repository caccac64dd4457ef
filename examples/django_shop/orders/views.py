from django.db import transaction
from django.forms import modelform_factory
from django.http import JsonResponse
from django.utils.translation import gettext_lazy
from django.views.decorators.http import require_POST

from .jobs import send_receipt
from .models import Order

OrderForm = modelform_factory(Order, fields=["email"])
SUBJECT = gettext_lazy("Your receipt")


@require_POST
@transaction.atomic
def place_order(request):
    form = OrderForm(request.POST)
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    order = form.save()
    # Before the commit, a worker would not find the order.
    transaction.on_commit(send_receipt.bind(order.pk, SUBJECT).dispatch_blocking)
    return JsonResponse({"order": order.pk}, status=201)
