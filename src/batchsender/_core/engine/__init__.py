"""The sender's decisions. Read this package first.

Nothing here waits, reads a clock or calls user code. The time arrives as an argument. Every class
is changed only under the sender's one lock, from whichever thread holds it; the one exception is
`Reservation`. The `runtime` package does the waiting, and carries the decisions out.

The rules
---------

1. An accepted message is in exactly one place until it is sent or given up.
2. It takes up room for all of that time, so memory is bounded.
3. Blame follows evidence. A failed call proves nothing by itself, whatever it raised. A message is
   given up only after it has failed alone, too often for chance, while others were delivered.
4. Each destination is pushed no harder than it can take, and a sick one cannot starve another.
5. On an ordered channel, no message passes an earlier one of its key.
6. A message is put in its next place before it leaves the last. So a KeyboardInterrupt, which can
   strike at any call, loses nothing.

The states of a message
-----------------------

===========  ================  ==================================================================
State        Held by           What happens next
===========  ================  ==================================================================
waiting      PutWaiters        There is no room for its `put`. It is not accepted yet. When room
                               comes, it is buffered.
reserved     Reservation       It was accepted without the lock. It is buffered when its channel
                               next begins an attempt, or when someone reads the counts.
buffered     Buffer            It goes in flight when its batch is due and gets a slot.
in flight    Attempt           The handler's answer makes it sent, given up, delayed or undecided.
                               If the same call delivered others, a failed message is scheduled.
delayed      ThrottleQueues    The handler said when it may come again. It then goes in flight.
undecided    RetryQueue        Its call delivered nothing. A later success on its channel makes it
                               scheduled or suspect. Until then it may go in flight as a probe.
scheduled    RetryQueue        It goes in flight again, in its batch or in a part of it.
suspect      RetryQueue        It has failed alone. It goes in flight with backoff, in few slots.
sent         Completions       The end.
given up     FailureBacklog    It is retried until `on_failure` takes it, and then it ends.
===========  ================  ==================================================================

A message that is not in flight can also be given up by `max_age`, a drop policy or a close.

The modules, in the order of a message's life
---------------------------------------------

Getting in       `reservation`, `admission`, `put_waiters`, `registry`
Waiting          `channel`, with its `buffer`, `retry` and `throttle` queues
Falling due      `planning`
Getting a slot   `scheduler`, `fairness`, `slots`, and `destination` with its `limits`
Going in flight  `batching`
After the call   `judgement` applies the policy, by way of `evidence`, `circuit` and `ordering`
Getting out      `settlement`, `completion`, `failures`
Being watched    `readings`, `stall`
"""
