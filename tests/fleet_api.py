"""A look inside the SuperLink, to see that nothing is left behind."""


def held_by(core):
    """How many messages, objects and uploads are in memory."""
    state = core._state
    return state.num_message_ins() + state.num_message_res() + len(core._store) + len(state._object_push_sessions)
