"""The sender for programs with no event loop.

A `BlockingSender` is a `QueueMessageSender` whose event loop runs in a daemon thread. `enqueue` and
`put` are safe from any thread already, so they run on the caller's. A call that needs the loop,
such as `flush` or `close`, is submitted to that thread, and the caller blocks for its result.

Such a program has no `async with` to start and close the sender. So it starts on first use, and
hooks close it when the process exits. One that the program drops closes once it has delivered.

* `sender` is the public class.
* `lifecycle` starts the inner sender, waits for it and closes it.
* `loop_thread` is the thread and its event loop.
* `exit_hooks` gives the three stages of an exit. `sigterm` serves a process that is terminated.
* `fork_hooks` gives the three stages of a fork. `uwsgi` serves a master that forks without them.
"""
