"""The standard board, as NumPy tables. This module does not import JAX.

Provinces are numbered seas first, then coastal, then inland. The 81 *locations* are the 75 provinces and
then the six named coasts. Tables that depend on a unit lead with [unit type, location].
"""

import numpy as np

POWERS = ("AUSTRIA", "ENGLAND", "FRANCE", "GERMANY", "ITALY", "RUSSIA", "TURKEY")
NOBODY = -1
NO_UNIT, ARMY, FLEET = 0, 1, 2
CENTRES_TO_WIN = 18
UNREACHABLE = 99

START = (
    ("A BUD", "A VIE", "F TRI"),
    ("A LVP", "F EDI", "F LON"),
    ("A MAR", "A PAR", "F BRE"),
    ("A BER", "A MUN", "F KIE"),
    ("A ROM", "A VEN", "F NAP"),
    ("A MOS", "A WAR", "F SEV", "F STP/SC"),
    ("A CON", "A SMY", "F ANK"),
)
_NEUTRAL_CENTRES = "BEL BUL DEN GRE HOL NWY POR RUM SER SPA SWE TUN"
_SEAS = "ADR AEG BAL BAR BLA BOT EAS ENG HEL ION IRI LYO MAO NAO NTH NWG SKA TYS WES"
_COASTAL = """ALB ANK APU ARM BEL BER BRE BUL CLY CON DEN EDI FIN GAS GRE HOL KIE LON LVN LVP MAR NAF NAP NWY
    PIC PIE POR PRU ROM RUM SEV SMY SPA STP SWE SYR TRI TUN TUS VEN WAL YOR"""
_INLAND = "BOH BUD BUR GAL MOS MUN PAR RUH SER SIL TYR UKR VIE WAR"
_COASTS = "BUL/EC BUL/SC SPA/NC SPA/SC STP/NC STP/SC"

# Each border once, under the name that sorts first.
_ARMY_BORDERS = """
    ALB GRE SER TRI; ANK ARM CON SMY; APU NAP ROM VEN; ARM SEV SMY SYR; BEL BUR HOL PIC RUH;
    BER KIE MUN PRU SIL; BOH GAL MUN SIL TYR VIE; BRE GAS PAR PIC; BUD GAL RUM SER TRI VIE;
    BUL CON GRE RUM SER; BUR GAS MAR MUN PAR PIC RUH; CLY EDI LVP; CON SMY; DEN KIE SWE; EDI LVP YOR;
    FIN NWY STP SWE; GAL RUM SIL UKR VIE WAR; GAS MAR PAR SPA; GRE SER; HOL KIE RUH; KIE MUN RUH;
    LON WAL YOR; LVN MOS PRU STP WAR; LVP WAL YOR; MAR PIE SPA; MOS SEV STP UKR WAR; MUN RUH SIL TYR;
    NAF TUN; NAP ROM; NWY STP SWE; PAR PIC; PIE TUS TYR VEN; POR SPA; PRU SIL WAR; ROM TUS VEN;
    RUM SER SEV UKR; SER TRI; SEV UKR; SIL WAR; SMY SYR; TRI TYR VEN VIE; TUS VEN; TYR VEN VIE; UKR WAR;
    WAL YOR"""
_FLEET_BORDERS = """
    ADR ALB APU ION TRI VEN; AEG BUL/SC CON EAS GRE ION SMY; ALB GRE ION TRI; ANK ARM BLA CON;
    APU ION NAP VEN; ARM BLA SEV; BAL BER BOT DEN KIE LVN PRU SWE; BAR NWG NWY STP/NC; BEL ENG HOL NTH PIC;
    BER KIE PRU; BLA BUL/EC CON RUM SEV; BOT FIN LVN STP/SC SWE; BRE ENG GAS MAO PIC; BUL/EC CON RUM;
    BUL/SC CON GRE; CLY EDI LVP NAO NWG; CON SMY; DEN HEL KIE NTH SKA SWE; EAS ION SMY SYR; EDI NTH NWG YOR;
    ENG IRI LON MAO NTH PIC WAL; FIN STP/SC SWE; GAS MAO SPA/NC; GRE ION; HEL HOL KIE NTH; HOL KIE NTH;
    ION NAP TUN TYS; IRI LVP MAO NAO WAL; LON NTH WAL YOR; LVN PRU STP/SC; LVP NAO WAL;
    LYO MAR PIE SPA/SC TUS TYS WES; MAO NAF NAO POR SPA/NC SPA/SC WES; MAR PIE SPA/SC; NAF TUN WES; NAO NWG;
    NAP ROM TYS; NTH NWG NWY SKA YOR; NWG NWY; NWY SKA STP/NC SWE; PIE TUS; POR SPA/NC SPA/SC; ROM TUS TYS;
    RUM SEV; SKA SWE; SMY SYR; SPA/SC WES; TRI VEN; TUN TYS WES; TUS TYS; TYS WES"""

PROVINCES = tuple(f"{_SEAS} {_COASTAL} {_INLAND}".split())
LOCATIONS = (*PROVINCES, *_COASTS.split())
INDEX = {name: index for index, name in enumerate(LOCATIONS)}
SEAS = len(_SEAS.split())
SHORES = slice(SEAS, SEAS + len(_COASTAL.split()))  # the coastal provinces
HERE = np.arange(len(PROVINCES), dtype=np.int32)
PROVINCE_OF = np.array([INDEX[name[:3]] for name in LOCATIONS], np.int32)  # [locations]
PART_OF = PROVINCE_OF[:, None] == HERE  # [locations, provinces]


def _borders(text: str) -> np.ndarray:
    table = np.zeros((len(LOCATIONS), len(LOCATIONS)), bool)
    for entry in text.split(";"):
        first, *others = (INDEX[name] for name in entry.split())
        table[first, others] = True
    return table | table.T


def _steps(adjacent: np.ndarray) -> np.ndarray:
    steps = np.where(np.eye(len(adjacent), dtype=bool), 0, np.where(adjacent, 1, UNREACHABLE))
    for between in range(len(adjacent)):
        steps = np.minimum(steps, steps[:, between, None] + steps[between])
    return steps.astype(np.int32)


def _homes() -> np.ndarray:
    homes = np.full(len(PROVINCES), NOBODY, np.int8)
    for power, units in enumerate(START):
        homes[[INDEX[unit[2:5]] for unit in units]] = power
    return homes


# [unit type, location, location]: it can move there without a convoy.
MOVES = np.stack([np.zeros((len(LOCATIONS),) * 2, bool), _borders(_ARMY_BORDERS), _borders(_FLEET_BORDERS)])
STANDS = MOVES.sum(axis=2) > 0  # [unit type, location]: such a unit can be there
REACHES = MOVES @ PART_OF  # [unit type, location, province]: it can move to some coast of it
BORDERS = PART_OF.T @ REACHES.any(axis=0)  # [provinces, provinces]: by land or water

HOME = _homes()  # [provinces] the power that may build there, or NOBODY
IS_CENTRE = (HOME != NOBODY) | np.isin(PROVINCES, _NEUTRAL_CENTRES.split())

STEPS = _steps(BORDERS)  # [provinces, provinces] borders to cross, over land and water alike
# [unit type, location, province]: moves that such a unit needs without a convoy, or UNREACHABLE.
DISTANCE = np.stack([np.where(PART_OF, _steps(moves)[..., None], UNREACHABLE).min(axis=1) for moves in MOVES])
