"""The generated environments draw on these common English words of five letters, and on these first names."""

WORDS = """
about above actor adult after again agent alarm album alive alone angle angry apple apron arrow awake badge baker beach
beard begin bench berry birth black blade blank blend block bloom board boast bonus brain brave bread brick bride bring
broad brown brush build cabin cable camel candy carry catch chain chair chalk charm chart cheap check cheek chess chest
chief child claim class clean clear clerk cliff climb clock close cloth cloud coach coast coral count court cover craft
crane cream crisp cross crowd crown curve daily dairy dance delay depth diary doubt dough draft dream dress drift drink
drive eager eagle early earth eight elbow empty enjoy enter equal event exact extra fable faith fancy feast fence field
final first flame flash fleet float flock floor flour flute focus force frame fresh front frost fruit giant glass globe
glove grace grain grand grape grass great green group guard guess guest guide habit happy heart heavy hedge honey horse
hotel house human ideal image index ivory jelly jewel joint judge juice knife knock label large laugh layer learn lemon
level light limit linen local lodge lucky lunch magic major maple march match medal melon metal model money month motor
mount mouse mouth music nerve never night noble noise north novel nurse ocean offer olive onion orbit order organ otter
paint panel paper party patch peace peach pearl phone piano piece pilot place plain plane plant plate point porch pound
power press price pride print prize proof proud queen quick quiet quilt radio raise ranch range rapid raven reach ready
reply ridge right river roast robin rough round route royal salad sauce scale scarf scene score sense shade shape share
sharp sheep sheet shelf shell shine shirt shore short skill sleep slice small smart smile smoke snake solid sound south
space spare spark speak speed spice spoon sport stage stair stamp stand start steam steel stick stone storm story stove
straw sugar sweet swing table taste teach thank thick thing think three thumb tiger toast today tooth torch touch tower
track trade trail train treat trend trick truck trunk trust truth tulip uncle under union value video visit voice wagon
watch water whale wheat wheel white whole woman world worth write yield young youth zebra
""".split()  # noqa: SIM905

NAMES = """
Ada Ali Amir Anna Basil Bea Boris Carl Chen Cora Dara Diego Dora Edith Elif Emil Farah Felix Freya Gita Glen Greta Hana
Hugo Ida Igor Iris Jade Jonas Juno Kai Kira Kofi Lars Lena Luis Mara Milo Mina Nadia Nils Nora Olga Omar Otto Pia Priya
Quinn Rafa Rosa Ruth Sami Sara Sven Tara Theo Tomas Uma Vera Viktor Wanda Wen Xena Yara Yusuf Zara Zoe
""".split()  # noqa: SIM905
