from django.db import connection, transaction
from django.forms import modelform_factory
from django.http import JsonResponse
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST

from recado.integrations.django import bus

from .events import OrderPlaced
from .models import Order

OrderForm = modelform_factory(Order, fields=["dish", "email"])


@csrf_exempt
@require_POST
def place(request):
    form = OrderForm(request.POST)
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    with transaction.atomic():
        order = form.save()
        bus.publish(connection, OrderPlaced(order.id, order.dish))
    return JsonResponse({"id": order.id}, status=201)
