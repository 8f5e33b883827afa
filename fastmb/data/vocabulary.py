"""Aliases of behaviour names and column names in event logs and published data sets."""

import functools
import re
import unicodedata
from collections.abc import Sequence

BEHAVIOR_ALIASES = {
    "view": "view views viewed pv ipv click clicks clicked pageview productview itemview viewitem "
    "viewproduct productviewed detail detailview detailpageview browse",
    "fav": "fav favorite favourite favorites favourites collect wishlist addtowishlist "
    "addtofavorites productaddedtowishlist",
    "cart": "cart carts addtocart addcart addedtocart productadded basket addtobasket addtobag",
    "buy": "buy buys bought purchase purchases purchased transaction transactions order orders "
    "ordered ordercompleted alipay checkoutcompleted",
}

# In order of preference.
COLUMN_ALIASES = {
    "user": "userid user uid visitorid visitor customerid customer clientid memberid shopperid "
    "userpseudoid anonymousid domainuserid fullvisitorid distinctid",
    "item": "itemid item iid productid product sku skuid articleid goodsid stockcode asin",
    "behavior": "eventtype event eventname behavior behaviour behaviortype behaviourtype action "
    "actiontype interaction interactiontype type",
    "time": "eventtime timestamp eventtimestamp time ts datetime createdat eventdate date "
    "invoicedate orderdate derivedtstamp collectortstamp",
}

REMOVAL_ALIASES = (
    "removefromcart removedfromcart cartremove cartremoved removecart productremoved uncart "
    "removefrombasket removefrombag deletefromcart cartdelete productremovedfromcart"
)

# Behaviours that belong to no funnel stage and cannot be an alias of a purchase.
IGNORED_BEHAVIORS = frozenset(
    f"{REMOVAL_ALIASES} removefromwishlist search viewcart begincheckout refund return impression "
    "login logout sessionstart firstvisit scroll userengagement viewitemlist pageping".split()
)

NULL_SPELLINGS = frozenset(
    [
        "na",
        "n/a",
        "#n/a",
        "<na>",
        "nan",
        "null",
        "(null)",
        "<null>",
        "none",
        "(none)",
        "nil",
        "undefined",
        "unknown",
        "(unknown)",
        "missing",
        "not set",
        "(not set)",
        "not_set",
        "anonymous",
        "guest",
        "-",
        "?",
        "-1",
        "00000000-0000-0000-0000-000000000000",
    ]
)

_STAGES = {alias: stage for stage, text in BEHAVIOR_ALIASES.items() for alias in text.split()}
_ROLES = {alias: role for role, text in COLUMN_ALIASES.items() for alias in text.split()}


@functools.lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Remove case, width, whitespace and punctuation: `Add to cart` becomes `addtocart`."""
    text = unicodedata.normalize("NFKC", name)
    text = re.sub(r":(token|float)(_seq)?$", "", text)  # RecBole's column types
    return re.sub(r"[\W_]", "", text).casefold()


def get_funnel_stage(name: str) -> str | None:
    """Return the funnel stage of which `name` is an alias, or None."""
    return _STAGES.get(normalize_name(name))


def is_removal(name: str) -> bool:
    """Return whether `name` is an alias of a removal from the cart."""
    return normalize_name(name) in REMOVAL_ALIASES.split()


def get_cart_indices(behaviors: Sequence[str]) -> list[int]:
    """Return the indices of the `behaviors` that include cart additions, such as "fav+cart"."""
    return [
        k for k, name in enumerate(behaviors) if "cart" in map(get_funnel_stage, name.split("+"))
    ]


@functools.lru_cache(maxsize=4096)
def get_column_alias(name: str) -> str | None:
    """Return the entry of `COLUMN_ALIASES` that the column `name` matches, or None.

    A nested column matches by its last two parts (`user.id`) or its last (`items[].sku`), and the
    name of a list matches in the singular.
    """
    parts = re.sub(r"s\[\]", "", name, flags=re.IGNORECASE).split(".")
    keys = [normalize_name(text) for text in (name, "".join(parts[-2:]), parts[-1])]
    if len(parts) > 1 and keys[-1] == "type":  # device.type is not a behaviour
        keys.pop()
    return next((key for key in keys if key in _ROLES), None)


def get_column_role(name: str) -> str | None:
    """Return the column role of which `name` is an alias, or None."""
    return _ROLES.get(get_column_alias(name) or "")
