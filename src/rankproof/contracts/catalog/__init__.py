"""The contracts, each with its cases and the mistakes that people make with it."""

from rankproof.contracts.catalog import assemble_shards, reduce_slots, replica_mean

CONTRACTS = {
    contract.name: contract for contract in (reduce_slots.CONTRACT, assemble_shards.CONTRACT, replica_mean.CONTRACT)
}
