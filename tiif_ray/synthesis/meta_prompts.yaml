# The instructions for the language model. Model-written.
# A build's `meta_prompts:` file has this form, and replaces the entries that it names.
#
# Under `types`, {pool} stands for a concept sampled from that pool, and {pool_a} and {pool_b} for
# two different ones. Every sampled concept must appear in the generated prompt. `example` is
# shown to the model as a good reply, with the concepts under `samples` filled in.

stages:
  extract: >-
    You sort the concepts in text-to-image prompts into pools. Copy words from the prompts, and
    leave a pool empty if nothing belongs in it. object: singular nouns for things. creature:
    singular nouns for people and animals. color, shape, texture: adjectives. 2d: left, right, above
    and the like. 3d: relations in depth. action: verbs ending in -ing that take an object.
    numeracy: number words above one. differentiation: how two things of one kind differ.
    comparison: comparatives with "than". negation: words that say something is absent.
    Reply in JSON.
  theme: >-
    You list what a picture on a given theme might show: many different things, and people or
    animals, each as a singular noun of one or two words. Reply in JSON.
  compose: >-
    You write prompts for a benchmark of text-to-image models. A prompt is one natural sentence that
    describes a picture. It uses every given word, states only what can be seen, and adds little
    else. Reply in JSON.
  lengthen: >-
    You rewrite a text-to-image prompt as one rich paragraph of 60 to 110 words. Keep every object,
    attribute, number, relation, negation and style, in the same words. Keep quoted text exactly,
    in its quotation marks. Add only setting, light and mood: no new main objects, no new quoted
    text, and nothing that contradicts the prompt. Reply in JSON.
  question: >-
    You write the yes/no questions that check a picture against its prompt. List each concept of the
    prompt: every object, attribute, number, action, relation, comparison and absence. `concept`
    copies its words from the prompt. `question` checks that concept alone, and its answer for a
    faithful picture is yes; for a number, ask for exactly that many. `contrast` is a near miss,
    whose answer for a faithful picture is certainly no: swap two colors, reverse a relation, change
    a number, or ask for another object instead. Reply in JSON.
  verify: >-
    A picture shows just what a prompt describes. Answer each question about that picture, in order,
    with yes or no, or with unclear if the prompt does not settle it. Reply in JSON.

samples:
  object_a: lantern
  object_b: basket
  creature: badger
  color_a: teal
  color_b: golden
  shape_a: oval
  shape_b: rectangular
  texture_a: copper
  texture_b: velvet
  2d: next to
  3d: far beyond
  action: nudging
  numeracy_a: eight
  numeracy_b: nine
  differentiation: one dusty, the other polished
  comparison: bulkier than
  negation: and no
  style: stained glass
  word: voyage

types:
  # Attributes
  shape+color:
    ask: Show a {color_a} {shape_a} {object_a} and a {color_b} {shape_b} {object_b}. Make plain which color and shape belong to which.
    example: A {color_a} {shape_a} {object_a} and a {color_b} {shape_b} {object_b} rest on a porch.
  color+texture:
    ask: Show a {color_a} {object_a} and a {color_b} {texture_a} {object_b}. The contrast of colors comes first; only one names its material.
    example: A {color_a} {object_a} stands with a {color_b} {texture_a} {object_b} in a hallway.
  texture+color:
    ask: Show a {texture_a} {object_a} and a {color_a} {texture_b} {object_b}. The contrast of materials comes first; only one names its color.
    example: A {texture_a} {object_a} and a {color_a} {texture_b} {object_b} share a shelf.
  shape+texture:
    ask: Show a {shape_a} {texture_a} {object_a} and a {shape_b} {texture_b} {object_b}. Name no colors.
    example: An {shape_a} {texture_a} {object_a} and a {shape_b} {texture_b} {object_b} sit in an attic.

  # Relations
  2d_spatial_relation:
    ask: Show a {object_a} {2d} a {object_b}. The layout is the only demand, so use no adjectives.
    example: A {object_a} stands {2d} a {object_b}.
  3d_spatial_relation:
    ask: Show a {object_a} {3d} a {object_b}. Depth is the only demand, so use no adjectives.
    example: In a field, a {object_a} lies {3d} a {object_b}.
  action+2d:
    ask: Show a {creature} {action} a {object_a}, {2d} a {object_b}. Make plain who acts, and where.
    example: A {creature} is {action} a {object_a} {2d} a {object_b}.
  action+3d:
    ask: Show a {creature} {action} a {object_a}, {3d} a {object_b}. Make plain who acts, and at what depth.
    example: A {creature}, {3d} a {object_b}, is {action} a {object_a}.

  # Reasoning
  numeracy:
    ask: Show exactly {numeracy_a} of {object_a} and {numeracy_b} of {object_b}, where each can be counted.
    example: A courtyard holds {numeracy_a} {object_a}s and {numeracy_b} {object_b}s.
  negation:
    ask: Show a {object_a} {negation} {object_b}. The second thing is named but must be absent.
    example: A windowsill with a {object_a} {negation} {object_b}.
  differentiation:
    ask: Show two of {object_a}, {differentiation}. They differ in nothing else.
    example: Two {object_a}s hang on a wall, {differentiation}.
  comparison:
    ask: Show a {object_a} that is {comparison} a {object_b}, so that the eye can compare them.
    example: The {object_a} on the floor is {comparison} the {object_b}.

  # Attribute and relation
  action+color:
    ask: Show a {creature} {action} a {color_a} {object_a} near a {color_b} {object_b}. The color tells which one is acted on.
    example: A {creature} is {action} a {color_a} {object_a} near a {color_b} {object_b}.
  action+texture:
    ask: Show a {creature} {action} a {texture_a} {object_a} near a {texture_b} {object_b}. The material tells which one is acted on.
    example: Near a {texture_b} {object_b}, a {creature} is {action} a {texture_a} {object_a}.
  color+2d:
    ask: Show a {color_a} {object_a} {2d} a {color_b} {object_b}. Both the colors and the layout must be beyond doubt.
    example: A {color_a} {object_a} sits {2d} a {color_b} {object_b}.
  color+3d:
    ask: Show a {color_a} {object_a} {3d} a {color_b} {object_b}, with enough of each in view to tell its color.
    example: On a beach, a {color_a} {object_a} is {3d} a {color_b} {object_b}.
  shape+2d:
    ask: Show a {shape_a} {object_a} {2d} a {shape_b} {object_b}. Keep the shapes even if they are unusual.
    example: An {shape_a} {object_a} is placed {2d} a {shape_b} {object_b}.
  shape+3d:
    ask: Show a {shape_a} {object_a} {3d} a {shape_b} {object_b}, with both outlines in view.
    example: An {shape_a} {object_a} stands {3d} a {shape_b} {object_b} on a lawn.
  texture+2d:
    ask: Show a {texture_a} {object_a} {2d} a {texture_b} {object_b}. Keep the materials even if they are unusual.
    example: A {texture_a} {object_a} rests {2d} a {texture_b} {object_b}.
  texture+3d:
    ask: Show a {texture_a} {object_a} {3d} a {texture_b} {object_b}, with both surfaces in view.
    example: In a barn, a {texture_a} {object_a} is {3d} a {texture_b} {object_b}.

  # Attribute and reasoning
  numeracy+color:
    ask: Show exactly {numeracy_a} of {color_a} {object_a} and {numeracy_b} of {color_b} {object_b}. Each group has one color.
    example: A stall displays {numeracy_a} {color_a} {object_a}s and {numeracy_b} {color_b} {object_b}s.
  numeracy+texture:
    ask: Show exactly {numeracy_a} of {texture_a} {object_a} and {numeracy_b} of {texture_b} {object_b}. Each group has one material.
    example: A cellar holds {numeracy_a} {texture_a} {object_a}s and {numeracy_b} {texture_b} {object_b}s.
  negation+color:
    ask: Show a {color_a} {object_a} {negation} {color_b} {object_b}. The second thing and its color must be absent.
    example: A doorstep with a {color_a} {object_a} {negation} {color_b} {object_b}.
  negation+texture:
    ask: Show a {texture_a} {object_a} {negation} {texture_b} {object_b}. The second thing and its material must be absent.
    example: A workbench with a {texture_a} {object_a} {negation} {texture_b} {object_b}.
  differentiation+color:
    ask: Show two of {object_a}, {differentiation}. The first is {color_a} and the second is {color_b}.
    example: Two {object_a}s, {differentiation}; the first is {color_a} and the second is {color_b}.
  differentiation+texture:
    ask: Show two of {object_a}, {differentiation}. The first is {texture_a} and the second is {texture_b}.
    example: Two {object_a}s on a step, {differentiation}; the first is {texture_a} and the second is {texture_b}.
  comparison+color:
    ask: Show a {color_a} {object_a} that is {comparison} a {color_b} {object_b}. The comparison must not be about color.
    example: A {color_a} {object_a} is {comparison} the {color_b} {object_b} on the same rug.
  comparison+texture:
    ask: Show a {texture_a} {object_a} that is {comparison} a {texture_b} {object_b}. The comparison must not be about material.
    example: In a shed, a {texture_a} {object_a} looks {comparison} a {texture_b} {object_b}.

  # Relation and reasoning
  numeracy+2d:
    ask: Show exactly {numeracy_a} of {object_a} {2d} {numeracy_b} of {object_b}, as two separate groups.
    example: There are {numeracy_a} {object_a}s {2d} {numeracy_b} {object_b}s.
  numeracy+3d:
    ask: Show exactly {numeracy_a} of {object_a} {3d} a {object_b}, with none fully hidden.
    example: On a pier, {numeracy_a} {object_a}s stand {3d} a {object_b}.
  negation+2d:
    ask: Show a {creature} {2d} a {object_a}, {negation} {object_b}. The last thing is named but must be absent.
    example: A {creature} waits {2d} a {object_a}, {negation} {object_b} is in sight.
  negation+3d:
    ask: Show a {creature} {3d} a {object_a}, {negation} {object_b}. The last thing must be absent, not just hidden.
    example: A meadow with a {creature} {3d} a {object_a} {negation} {object_b}.
  differentiation+2d:
    ask: Show two of {object_a}, {differentiation}. The first is {2d} the second.
    example: Two {object_a}s, {differentiation}, with the first {2d} the second.
  differentiation+3d:
    ask: Show two of {object_a}, {differentiation}. The first is {3d} the second.
    example: Two {object_a}s on a path, {differentiation}, with the first {3d} the second.
  comparison+2d:
    ask: Show a {object_a} {2d} a {object_b}, where the first is {comparison} the second.
    example: The {object_a} {2d} the {object_b} is {comparison} it.
  comparison+3d:
    ask: Show a {object_a} {3d} a {object_b}, where the first is {comparison} the second in spite of perspective.
    example: A {object_a} stands {3d} a {object_b}, and is clearly {comparison} it.

  # Text and style. Their questions follow from their words and their style, with no model.
  text:
    ask: Describe a poster, sign, label or cover that shows a {object_a}, without saying what is written on it. Apart from that, give one to five short words to write on it, inspired by "{word}".
    example: A travel poster with a {object_a} on a misty quay
  style:
    ask: Show a {creature} with a {object_a}, in {style} style. Name the style, and let it carry the picture.
    example: A {creature} dozing by a {object_a}, in {style} style.
