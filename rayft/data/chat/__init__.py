"""Renders a conversation with an unchanged chat template, and finds the assistant's text in the result.

A turn starts where the prompt that the model would get at inference stops, and ends with the token at which inference
stops. What a template wants and writes is found by rendering small probe chats. So templates need no
`{% generation %}` marks, and rayft needs no table of models.
"""

from rayft.data.chat.examples import LengthLimit
from rayft.data.chat.template import ChatTemplate
from rayft.data.chat.turns import Marked

__all__ = ["ChatTemplate", "LengthLimit", "Marked"]
