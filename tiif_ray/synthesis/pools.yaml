# The concepts that prompts are composed from. Model-written.
# A build's `pools:` file has this form, and replaces the pools that it names.

# The paper's ten pools.
color: [red, orange, yellow, green, blue, purple, pink, brown, black, white, gray]
shape: [round, square, triangular, cylindrical, conical, hexagonal, star-shaped, heart-shaped,
  crescent-shaped, spiral]
texture: [wooden, metal, glass, plastic, leather, rubber, stone, woolen, paper, wicker, ceramic,
  furry]
2d: [to the left of, to the right of, above, below, on top of, underneath]
3d: [in front of, behind, closer to the viewer than, farther from the viewer than, inside, outside]
action: [carrying, pushing, pulling, holding, lifting, sniffing, kicking, dragging, hugging,
  throwing, biting, jumping over, leaning against, sitting on]
numeracy: [two, three, four, five, six, seven]
differentiation: ["one new, the other broken", "one wet, the other dry", "one clean, the other muddy",
  "one upright, the other toppled", "one plain, the other decorated", "one huge, the other tiny",
  "one glowing, the other dull", "one bare, the other snow-covered"]
comparison: [larger than, smaller than, taller than, shorter than, wider than, narrower than,
  cleaner than, dirtier than, older than, newer than]
negation: [without, with no, but no]

# What those concepts are about.
object: [anchor, anvil, armchair, backpack, barrel, bathtub, bell, bench, bicycle, birdhouse, boat,
  book, boot, bottle, bowl, broom, bucket, cabinet, camera, candle, canoe, clock, crate, crown, cup,
  cushion, drum, easel, fan, flowerpot, globe, guitar, hammer, harp, hat, helmet, jar, jug, kettle,
  kite, ladder, lamp, mailbox, mask, mirror, piano, plate, radio, robot, saddle, scooter, shield,
  shovel, skateboard, sled, sofa, spoon, stool, suitcase, teapot, telephone, telescope, tent,
  toaster, toolbox, tray, trophy, trumpet, typewriter, umbrella, vase, violin, wagon, wheelbarrow]
creature: [astronaut, baker, bear, beaver, boy, cat, chef, clown, dog, elephant, farmer, firefighter,
  fox, girl, goat, gorilla, kangaroo, knight, monkey, otter, panda, pirate, rabbit, raccoon, sailor,
  squirrel, tiger]
style: [watercolor, pixel art, ukiyo-e woodblock, cubist, art nouveau, charcoal sketch, claymation,
  pop art, mosaic, low-poly 3D]
word: [open, welcome, fresh, summer, market, dream, north, coffee, journey, garden, music, harbor,
  festival, bakery, winter, hello, library, sunrise, station, victory]

# Relations that rule each other out. Putting one for the other makes a question that expects no.
opposites: [left / right, above / below, on top of / underneath, in front of / behind,
  closer to / farther from, inside / outside, larger / smaller, taller / shorter, wider / narrower,
  cleaner / dirtier, older / newer]
