# Drafts a release note, has it reviewed, and redrafts it until it passes or three rounds are up.
#   subflows run examples/release_note.yaml '{"topic": "faster exports"}'
id: release-note
name: Release note
description: Writes a short release note and has it reviewed.
retry: {max_attempts: 2, backoff: 1}
nodes:
  - id: count
    type: set
    config:
      values: {round: "lookup('round', 0) + 1"}
  - id: draft
    type: agent
    config:
      prompt: |
        Write a release note of three sentences on {{ input.topic }}.
        {% if review %}Your last draft: {{ draft }}
        The reviewer said: {{ review.advice }}{% endif %}
  - id: review
    type: agent
    config:
      prompt: |
        Is this release note clear and free of jargon?
        {{ draft }}
      output_schema:
        type: object
        required: [ok, advice]
        properties: {ok: {type: boolean}, advice: {type: string}}
  - id: done
    type: end
    config: {output: "{{ draft }}"}
edges:
  - {from: count, to: draft}
  - {from: draft, to: review}
  - {from: review, to: count, condition: "!review.ok && round < 3", loop: true}
  - {from: review, to: done}
