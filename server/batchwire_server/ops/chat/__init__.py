"""Chat: a chat's token ids, and labels for the assistant's turns.

`messages` reads a cell as a list of messages. `template` runs the chat template, and notes what it wrote for
each message. `sandbox` limits what the template may do. `turns` tries a template on made-up chats, to learn
which forms of message it takes and where the assistant's turns begin. `encoding` tokenizes the text, and
`stage` joins them all up.
"""
